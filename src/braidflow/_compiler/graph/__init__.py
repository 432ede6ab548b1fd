"""`nn.Graph`, its blocks, its config and its cache of steps."""
