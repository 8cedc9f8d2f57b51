"""Runs measurements, keeps their results and writes the report."""
