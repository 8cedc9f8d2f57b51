"""From PyTensor's operations and random variables to scalar expressions."""
