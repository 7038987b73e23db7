"""The commands of the CLI. Each imports its heavy dependencies only when it runs."""
