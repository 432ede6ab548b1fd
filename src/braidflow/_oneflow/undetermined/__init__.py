"""OneFlow 0.4's `Tensor(...)`, whose description can change until its first use."""
