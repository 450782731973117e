"""Other vendors' backends: stock ExecuTorch partitions and preprocesses, and we import the result."""

from ptec.vendors.edge import importable
from ptec.vendors.selection import partitioned, split, split_backend

__all__ = ["importable", "partitioned", "split", "split_backend"]
