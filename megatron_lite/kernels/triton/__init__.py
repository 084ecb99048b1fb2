"""Triton kernels. Triton is optional, so this package is imported only by `libraries.load`."""
