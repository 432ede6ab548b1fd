"""Saving, loading and resharding."""
