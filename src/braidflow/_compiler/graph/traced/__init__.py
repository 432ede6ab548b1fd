"""`Graph.trace` of an ordinary PyTorch step function, which steps its own optimizers."""
