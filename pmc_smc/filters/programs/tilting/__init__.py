"""Filters that steer a move draw by draw, and so suit any mix of draws."""
