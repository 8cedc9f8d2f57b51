"""The exact likelihood as a PyTensor graph, which NUTS can differentiate."""
