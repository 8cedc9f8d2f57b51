"""After the fit: states, forecasts, diagnostics and comparisons."""
