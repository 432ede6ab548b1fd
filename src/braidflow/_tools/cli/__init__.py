"""The `braidflow` command."""
