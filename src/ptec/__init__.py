"""A compiler from PyTorch to `.pte` files for the unmodified ExecuTorch runtime."""
