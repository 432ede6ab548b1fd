"""Running an op on global tensors at once: choose layouts, box, and compute on the shards."""
