"""The `braidflow` command."""

from braidflow.cli._app import main

__all__ = ["main"]
