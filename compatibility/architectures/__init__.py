"""Train every architecture of `transformers`, tiny, in each layout and in plain PyTorch."""
