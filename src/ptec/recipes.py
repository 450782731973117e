"""The ways to quantize. The compiler, the checker and the command line all read this table."""

from typing import NamedTuple

from ptec.errors import PtecError

NARROWEST_TABLE = 32  # A narrower one holds biases, such as those of relative positions, and no embeddings.


class Format(NamedTuple):
    bits: int
    group: int | None = None  # How many weights share a scale. None is a whole row.
    wide_rows: int = 0  # So many rows at the start have 8 bits instead. A vocabulary has its common tokens there.

    def __str__(self) -> str:
        wide = f"8 bits in {self.wide_rows:,} rows, then " if self.wide_rows else ""
        return f"{wide}{self.bits} bits" + (f" in groups of {self.group}" if self.group else "")


class Recipe(NamedTuple):
    name: str
    weights: Format
    tolerance: float  # How far a sound file may be from the float model, as a share of a result's largest magnitude.
    calibrates: bool = False  # It needs samples, and `weights` is only its usual form.

    def format_for(self, width: int) -> Format:
        """Rows that do not divide into groups take 8 bits."""
        return Format(8) if self.weights.group and width % self.weights.group else self.weights


RECIPES = {
    recipe.name: recipe
    for recipe in (
        # With 4 bits, the worst of all logits is far off on random tokens. Another model is off by 1 or more.
        Recipe("auto", Format(4), 0.6, calibrates=True),
        Recipe("static", Format(8), 0.3, calibrates=True),
        Recipe("int8", Format(8), 0.05),
        Recipe("8da4w", Format(4, 32), 0.3),
    )
}


def recipe_named(name: str | None) -> Recipe | None:
    if name not in (None, *RECIPES):
        *others, last = (f'"{known}"' for known in RECIPES)
        raise PtecError(
            f"quantize must be {', '.join(others)} or {last}, not {name!r}. For other kinds, use torchao first."
        )
    return None if name is None else RECIPES[name]


def check_options(recipe: Recipe | None, has_samples: bool, file_budget: object) -> None:
    if has_samples and not recipe:
        raise PtecError("Samples are for quantizing. Add --quantize (quantize=), or leave out --calibrate.")
    if file_budget is None:
        return
    if not recipe or recipe.name != "auto":
        raise PtecError('A file budget needs --quantize auto (quantize="auto"), which chooses the widths to fit it.')
    if not isinstance(file_budget, int) or isinstance(file_budget, bool) or file_budget < 1:
        raise PtecError(f"The file budget must be a whole number of bytes, such as 87_000_000, not {file_budget!r}.")
