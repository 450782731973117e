"""Comparing a compiled file with the model that it was made from."""
