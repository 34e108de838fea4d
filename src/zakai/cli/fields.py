"""The command `spde`."""
