"""The point-mass filter: one to three states on a lattice that follows the law."""
