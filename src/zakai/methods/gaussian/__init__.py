"""Filters whose law is one Gaussian: the extended and unscented Kalman filters, and the projection filter."""
