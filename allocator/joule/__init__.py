"""The default policy: its plans, what it measures, and its pace."""
