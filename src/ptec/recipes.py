"""The ways to quantize without calibration. The compiler, the checker and the command line all read this table."""

from typing import NamedTuple

from ptec.errors import PtecError

NARROWEST_TABLE = 32  # A narrower one holds biases, such as those of relative positions, and no embeddings.


class Format(NamedTuple):
    bits: int
    group: int | None = None  # How many weights share a scale. None is a whole row.


class Recipe(NamedTuple):
    name: str
    weights: Format
    tolerance: float  # How far a sound file may be from the float model, as a share of a result's largest magnitude.

    def format_for(self, width: int) -> Format:
        """Rows that do not divide into groups take 8 bits."""
        return Format(8) if self.weights.group and width % self.weights.group else self.weights


RECIPES = {recipe.name: recipe for recipe in (Recipe("int8", Format(8), 0.05), Recipe("8da4w", Format(4, 32), 0.3))}


def recipe_named(name: str | None) -> Recipe | None:
    if name not in (None, *RECIPES):
        choices = " or ".join(f'"{known}"' for known in RECIPES)
        raise PtecError(f"quantize must be {choices}, not {name!r}. For other kinds, use torchao first.")
    return None if name is None else RECIPES[name]
