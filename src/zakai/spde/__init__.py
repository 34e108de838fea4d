"""Stochastic PDEs."""
