"""Find the states that can be integrated out."""
