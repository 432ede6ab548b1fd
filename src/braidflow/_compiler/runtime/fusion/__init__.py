"""The fused tier: Inductor's kernels for the stretches of a plan, and CUDA graphs around them."""
