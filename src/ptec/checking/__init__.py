"""Comparing a compiled file with the model that it was made from."""

from ptec.checking.comparison import Outcome, compare
from ptec.checking.difference import quantized_tolerance
from ptec.checking.locating import explain
from ptec.checking.model import Call, Model

__all__ = ["Call", "Model", "Outcome", "compare", "explain", "quantized_tolerance"]
