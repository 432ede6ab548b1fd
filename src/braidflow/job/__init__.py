"""Scopes, and the job: a recorded program as plain data."""
