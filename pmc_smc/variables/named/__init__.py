"""The named models. Each is `StateSpace` with its functions filled in, and takes the same keywords."""
