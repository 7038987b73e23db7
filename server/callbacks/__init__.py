"""What watches a run: the console, Prometheus, and edits of the scenario file."""
