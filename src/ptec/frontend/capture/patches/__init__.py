"""Every change that is made to PyTorch while it exports. All are entered under the lock of `exclusive`."""
