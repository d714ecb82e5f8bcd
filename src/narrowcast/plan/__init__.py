"""What was decided, and the calibration statistics that complete it."""
