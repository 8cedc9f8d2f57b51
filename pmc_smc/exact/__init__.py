"""The Kalman and forward recursions, with their gradients and smoothers."""
