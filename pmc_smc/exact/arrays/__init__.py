"""Arithmetic on the small, strided arrays that the exact recursions take."""
