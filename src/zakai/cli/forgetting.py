"""The command `stability`."""
