"""A real board: its clock, meters, calibration and checks."""
