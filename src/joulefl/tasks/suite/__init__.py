"""Five real tasks whose data belongs to its devices. Each file is an ordinary `Task`, fit to copy."""
