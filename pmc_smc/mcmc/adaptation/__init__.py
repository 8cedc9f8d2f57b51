"""Warm-up, a stage a file."""
