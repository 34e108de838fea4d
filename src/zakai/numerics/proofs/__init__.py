"""Proofs about traced functions on all of space: exact derivatives, and lower bounds by interval arithmetic."""
