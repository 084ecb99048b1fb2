"""Triton kernels. Triton is optional, so this package is imported only where a GPU is found."""
