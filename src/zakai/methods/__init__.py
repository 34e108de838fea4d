"""Representations of the filter's law, each with its own predict and update."""
