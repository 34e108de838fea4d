"""Array kernels that know no model."""
