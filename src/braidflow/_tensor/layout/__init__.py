"""Placements, SBP, per-op rules and boxing plans."""
