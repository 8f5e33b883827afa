"""Triton kernels. Installed as `fastmb.kernels`."""
