"""Collecting all that cannot be lowered, so that the user hears of it at once."""

from ptec.errors import UnsupportedError
from ptec.notes import Origin

_MOST_PLACES = 5


class Refusals:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], dict[Origin, None]] = {}

    def add(self, operator: str, reason: str, origin: Origin) -> None:
        self._places.setdefault((operator, reason), {})[origin] = None

    def raise_any(self) -> None:
        if not self._places:
            return
        lines = ["These operators cannot be compiled for the ExecuTorch runtime:"]
        for (operator, reason), places in self._places.items():
            lines += [f"  {operator}: {reason}", *(f"    {place}" for place in list(places)[:_MOST_PLACES])]
            if len(places) > _MOST_PLACES:
                lines.append(f"    and in {len(places) - _MOST_PLACES} more places")
        lines.append(
            "Write them with other operators, move them out of the model, or give the runtime a custom kernel."
        )
        raise UnsupportedError("\n".join(lines))
