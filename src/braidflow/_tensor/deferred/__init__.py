"""Tensors that hold a formula and no memory until their first use."""
