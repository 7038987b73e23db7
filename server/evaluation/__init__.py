"""Measure the model: the estimate that a policy sees, the tests that it never does, and when to stop."""
