"""Laplace's approximation of the whole path, which also twists the particle filter."""
