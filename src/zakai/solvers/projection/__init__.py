"""The projection filter, on families of densities in one or two states."""
