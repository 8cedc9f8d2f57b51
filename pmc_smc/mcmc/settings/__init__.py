"""Warm-up's tuning numbers. They decide how fast a chain mixes, and which modes it is shown."""
