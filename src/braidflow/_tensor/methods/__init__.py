"""What `Tensor` has beyond PyTorch's: OneFlow's methods, its `repr` and its `backward`."""
