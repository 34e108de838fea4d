"""The `zakai` command. Nothing here imports JAX or NumPy until there is work for them."""

from zakai.cli.process import main

__all__ = ["main"]
