"""Modules, layers and data parallelism."""
