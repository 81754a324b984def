"""Triton kernels. Each sits beside a torch twin of the same signature: the CPU path and the kernel's oracle."""
