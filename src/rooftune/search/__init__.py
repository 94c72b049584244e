"""Tuning. Nothing here names an op."""
