"""Models that read their own past observations, through `y_past`."""
