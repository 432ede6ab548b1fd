"""Meshes with named axes, and laying models and batches out on them."""
