"""Product and peers side by side. Run `python -m benchmarks --help`."""
