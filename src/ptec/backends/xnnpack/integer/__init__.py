"""Putting quantized operations on XNNPACK's integer kernels."""
