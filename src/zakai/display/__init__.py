"""Plots and summaries for people to read."""
