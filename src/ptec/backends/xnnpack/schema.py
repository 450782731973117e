"""What the runtime's XNNPACK delegate takes: the format of its blob, and its limits."""

from ptec.pte.delegates import XNNPACK as BACKEND
from ptec.pte.xnnpack import (
    ALIGN_CORNERS,
    DATATYPES,
    GRAPH,
    IS_INPUT,
    IS_OUTPUT,
    KEEP_DIMS,
    MAX_RANK,
    NO_ID,
    NODE_TAGS,
    PER_CHANNEL,
    PER_GROUP,
    PER_TENSOR,
    PER_TOKEN,
    PLAIN,
    QUANTIZED,
    TRANSPOSE_B,
)

MAX_CONCAT = 5

__all__ = [
    "ALIGN_CORNERS", "BACKEND", "DATATYPES", "GRAPH", "IS_INPUT", "IS_OUTPUT", "KEEP_DIMS", "MAX_CONCAT", "MAX_RANK",
    "NODE_TAGS", "NO_ID", "PER_CHANNEL", "PER_GROUP", "PER_TENSOR", "PER_TOKEN", "PLAIN", "QUANTIZED", "TRANSPOSE_B",
]  # fmt: skip
