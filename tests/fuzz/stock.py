"""Whether ExecuTorch's own compiler does any better with a model that ptec refuses."""

import os

from executorch.runtime import Runtime


def runs_on_stock(program, calls):
    """In a process of its own, since such a model is likely to abort the runtime."""
    from executorch.exir import to_edge

    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
        for call in calls:
            loaded.load_method("forward").execute(call)
        os._exit(0)
    finally:
        os._exit(1)
