"""Filtering rows as they arrive."""

from zakai.inference.streaming.stream import Stream, Update

__all__ = ["Stream", "Update"]
