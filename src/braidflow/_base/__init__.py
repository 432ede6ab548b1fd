"""What every layer uses: errors, source lines, rank variables and PyTorch's private names."""
