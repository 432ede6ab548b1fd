"""Kernel fusion with Inductor, and CUDA graphs around the fused kernels."""
