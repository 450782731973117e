"""Thresholds so low that small graphs take the paths that are meant for large tensors."""

from unittest import mock

from ptec.passes import summation
from ptec.target.profile import Profile

SMALL = Profile(
    cached_score_bytes=256,
    blocked_score_bytes=128,
    least_queries=2,
    wide_layer_bytes=64,
    block_bytes=64,
    row_step=2,
    least_window_bytes=1,
    cut_bytes=0,
    delegate_weight_bytes=0,
)


def short_sums():
    """The length from which sums go in stages is a limit of their precision, and so is no part of a profile."""
    return mock.patch.multiple(summation, _LONGEST=16, _RUN=4)
