"""Moves in continuous time, to call inside `transition`."""
