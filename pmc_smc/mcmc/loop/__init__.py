"""The compiled Metropolis-Hastings loop."""
