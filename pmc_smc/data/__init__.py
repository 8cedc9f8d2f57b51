"""Rows, labels and times, as users hold them."""
