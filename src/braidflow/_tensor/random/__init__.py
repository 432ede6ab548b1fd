"""Random numbers on global tensors."""
