"""Filtering one row at a time, by the plans that the planners make for the rows so far."""
