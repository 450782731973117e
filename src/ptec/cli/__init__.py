"""The `ptec` command. Its modules import torch only inside the commands that need it."""

from ptec.cli.entry import main

__all__ = ["main"]
