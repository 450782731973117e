"""Comparing a compiled file with the model that it was made from."""

from ptec.check.comparison import Outcome, Verdict, compare
from ptec.check.locating import explain
from ptec.check.model import Call, Model

__all__ = ["Call", "Model", "Outcome", "Verdict", "compare", "explain"]
