"""The sections of a scenario, one module for each subject."""
