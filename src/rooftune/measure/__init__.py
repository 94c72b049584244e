"""Checking and timing. Nothing here names an op."""
