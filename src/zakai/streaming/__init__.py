"""Filtering rows as they arrive."""

from zakai.streaming.stream import Stream, Update

__all__ = ["Stream", "Update"]
