"""Maximum likelihood: `maximize` and `profile`."""
