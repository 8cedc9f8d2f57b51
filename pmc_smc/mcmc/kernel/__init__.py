"""The Metropolis-Hastings kernel: its blocks, their proposals, and the surrogate for delayed acceptance."""
