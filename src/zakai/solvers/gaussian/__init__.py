"""Filters whose law is one Gaussian: the extended and the unscented Kalman filter."""
