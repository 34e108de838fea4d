"""The likelihood as a function of the parameters, its maximum, and the posterior."""
