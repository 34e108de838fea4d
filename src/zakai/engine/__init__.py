"""The sweep over rows, and the planning that makes it meet a tolerance."""
