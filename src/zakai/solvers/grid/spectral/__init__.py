"""Spectral elements, for one state."""
