"""Ways to learn at a constant cost a row. Each takes over from SMC2, and never reruns the series."""
