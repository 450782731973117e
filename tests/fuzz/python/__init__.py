"""Random Python programs, with nested branches, loops, early exits and side effects."""
