"""Optimizers, their update rules and their schedulers."""
