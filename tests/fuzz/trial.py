"""One random graph, compiled for both backends and run against eager."""

import torch

import ptec
from tests.fuzz.graphs import generate
from tests.support import BACKENDS, Loaded, assert_same, cloned, compiled


def _results(module, calls):
    results = []
    for call in calls:
        after = cloned(call)
        with torch.no_grad():
            results.append(cloned([*module(*after), *after]))
    return results


def _replica(program):
    replica = program.module(check_guards=False)
    for name, buffer in list(replica.named_buffers()):
        replica.register_buffer(name, buffer.clone())
    return replica


def _copying_as_at_first(operator):
    """Whether `contiguous` or `reshape` copies can vary with the sizes. A file always does as the example did."""
    copies = []

    def call(x, *args, **kwargs):
        result = operator(x, *args, **kwargs)
        copies.append(result.untyped_storage()._cdata != x.untyped_storage()._cdata)
        return result.clone() if copies[0] else result

    return call


def _with_fixed_copies(replica):
    for node in replica.graph.nodes:
        if getattr(node.target, "_opname", "") in ("contiguous", "reshape", "flatten"):
            node.target = _copying_as_at_first(node.target)
    replica.recompile()
    return replica


def _exported(graph):
    """None if the program that PyTorch exports is itself not the model at all of these shapes."""
    try:
        program = ptec.export(graph.module(traced=True), cloned(graph.calls[0]), dynamic_shapes=graph.dims)
        if any(set(code) & set("<>") for code in program._guards_code):
            return None
        expected = _results(graph.module(traced=False), graph.calls)
        for got, want in zip(_results(_with_fixed_copies(_replica(program)), graph.calls), expected, strict=True):
            assert_same(got, want)
    except (ptec.PtecError, AssertionError, RuntimeError, IndexError, SyntaxError):
        return None
    return program, expected


def trial(seed):
    """Raises if a compiled file departs from eager. False if the seed gives no model that PyTorch can export."""
    graph = generate(seed)
    if not (found := _exported(graph)):
        return False
    program, expected = found
    for backend in BACKENDS:
        try:
            method = Loaded(compiled(program, backend=backend, alignment=(16, 4)[seed % 2]))
            for call, want in zip(graph.calls, expected, strict=True):
                after = cloned(call)
                assert_same([*method(*after), *after], want)
        except Exception as error:
            shapes = [[tuple(x.shape) for x in call] for call in graph.calls]
            raise AssertionError(f"Seed {seed} on {backend}, with inputs {shapes}:\n{graph.source()}") from error
    return True
