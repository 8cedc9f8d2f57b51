"""The weighted parameter values that SMC2 carries, and how they are renewed."""
