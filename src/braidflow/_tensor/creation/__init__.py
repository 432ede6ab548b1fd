"""Making new tensors, local or global."""
