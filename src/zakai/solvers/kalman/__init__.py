"""The Kalman filter."""
