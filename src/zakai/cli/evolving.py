"""The commands `evolve` and `maximize`."""
