"""OneFlow's programming model on PyTorch's kernels."""
