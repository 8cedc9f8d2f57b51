"""The other libraries, each driven at its best."""
