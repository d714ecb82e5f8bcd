"""Measuring tensors inside the graph, for calibration."""
