"""The compiled particle filter: its noise, resampling, loop and smoother."""
