"""A model that is ready to compile."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from ptec.files import StrPath
from ptec.hf import reference, tokenizer

# The inputs of one call, and what transformers gives for them.
Trial = tuple[tuple[Tensor, ...], list[Tensor]]
# An activation that rounds the other way changes many in the next layer, so in a deep model even two eager runs that
# add in a different order end up about a tenth apart.
_QUANTIZED_TOLERANCE = 0.2


@dataclass
class Source:
    methods: dict[str, ExportedProgram]
    module: Module
    trials_of: Callable[[Any], Iterator[Trial]]  # Takes `module`, or a quantized copy.
    constant_methods: dict[str, Any] = field(default_factory=dict)
    tokenizer_json: str | None = None
    quantize: str | None = None  # For the compiler to do.

    @property
    def tolerance(self) -> float | None:
        """For `trials`, as a share of the largest magnitude. None is that of any float model."""
        return _QUANTIZED_TOLERANCE if self.quantize else None

    def trials(self) -> Iterator[Trial]:
        """Calls of `forward`, to be made in order on one loaded method."""
        return self.trials_of(reference.quantized(self.module, self.quantize) if self.quantize else self.module)

    def saving_tokenizer(self, program: StrPath) -> AbstractContextManager[Path | None]:
        """Around the saving of `program`: puts the tokenizer beside it, if there is one and the block ends well."""
        return nullcontext() if self.tokenizer_json is None else tokenizer.saving(self.tokenizer_json, program)
