"""Optimizers and their update formulas."""
