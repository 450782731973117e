"""A tokenizer.json restated so that the C++ tokenizer of ExecuTorch's runners gives transformers' ids."""

from ptec.hf.runner_tokenizer.restating import Restated, restate, restore
from ptec.hf.runner_tokenizer.stages import NoEquivalentError

__all__ = ["NoEquivalentError", "Restated", "restate", "restore"]
