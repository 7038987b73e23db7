"""What a run leaves behind: its folder, log, totals and checkpoints."""
