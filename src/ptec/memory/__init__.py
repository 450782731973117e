"""Places buffers with known lifetimes in one arena."""

from ptec.memory.planner import pack

__all__ = ["pack"]
