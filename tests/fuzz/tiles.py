"""Thresholds so low that small graphs take the paths that are meant for large tensors."""

from contextlib import contextmanager
from unittest import mock

from ptec.api import pipeline
from ptec.backends.tiling.chains import Chain
from ptec.ops import Builder
from ptec.passes import Pass, remove_dead, summation
from ptec.passes.lifetimes import all_lifetimes
from ptec.passes.schedule import schedule
from ptec.target.profile import Profile

SMALL = Profile(
    cached_score_bytes=256,
    blocked_score_bytes=128,
    least_queries=2,
    wide_layer_bytes=64,
    block_bytes=64,
    row_step=2,
    deepest_product=3,
    hidden_block=3,
    column_step=1,
    least_window_bytes=1,
    least_winograd_depth=0,
    least_winograd_tiles=0,
    winograd_on_inputs=True,
    most_depthwise_taps=4,
    most_zero_taps=2,
    batch_bytes=0,
    least_pixels=1,
    cut_bytes=0,
    delegate_weight_bytes=0,
)


def _grown(lifetimes, start, axis, end):
    chain = Chain(lifetimes, start)
    if not chain.begin(axis):
        return None
    while chain.end < end and chain.reach > 1 and chain.grow():
        pass
    return (
        chain if chain.reach > 1 else _grown(lifetimes, start, axis, chain.end - 1) if chain.end > start + 1 else None
    )


def _longest_chains(lifetimes):
    start, end = 0, len(lifetimes.nodes)
    while start < end:
        node = lifetimes.nodes[start]
        axes = reversed(range(node.output.rank)) if len(node.outputs) == 1 and not node.regions else ()
        chains = list(filter(None, (_grown(lifetimes, start, axis, end) for axis in axes)))
        chain = max(chains, key=lambda chain: (not chain.is_row_by_row, len(chain.members)), default=None)
        start = chain.end if chain else start + 1
        if chain:
            yield chain


def strips_everywhere(turns=3):
    """Whatever can go by strips does, as if a budget asked for it."""

    def tile(function, target):
        schedule(function)
        chains = [chain for _, lifetimes in all_lifetimes(function.body) for chain in _longest_chains(lifetimes)]
        for chain in reversed(chains):
            chain.make_loop(Builder(function, target), turns, channels_last=turns % 2 == 1)
        remove_dead(function)

    return mock.patch.object(pipeline, "OPTIMIZE", (*pipeline.OPTIMIZE, Pass("tile everything", tile)))


@contextmanager
def small_limits():
    """The length from which sums go in stages is a limit of their precision, and so is no part of a profile."""
    with mock.patch.multiple(summation, _LONGEST=16, _RUN=4), strips_everywhere():
        yield
