"""Comparing a compiled file with the model that it was made from."""

from ptec.check.comparison import Outcome, compare
from ptec.check.difference import quantized_tolerance
from ptec.check.locating import explain
from ptec.check.model import Call, Model

__all__ = ["Call", "Model", "Outcome", "compare", "explain", "quantized_tolerance"]
