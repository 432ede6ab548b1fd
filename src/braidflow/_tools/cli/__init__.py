"""The `braidflow` command."""

from braidflow._tools.cli.app import main

__all__ = ["main"]
