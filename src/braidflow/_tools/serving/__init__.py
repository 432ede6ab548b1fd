"""Saved models, inference sessions and the model server."""
