"""The skyline search under numba. Importing this module is slow, so it is imported only when it is needed."""

import inspect

import numba
import numpy as np
from numba.extending import register_jitable

from ptec.memory import skyline

# The search allocates nothing. Without numba's runtime, its calls do not count references to every array of the state.
for _, helper in inspect.getmembers(skyline, inspect.isfunction):
    if helper.__module__ == skyline.__name__:
        register_jitable(_nrt=False)(helper)

try:
    run = numba.njit(skyline.run, cache=True, _nrt=False)
except RuntimeError:  # neither the package's folder nor the user's cache can be written
    run = numba.njit(skyline.run, _nrt=False)


def on_arrays(state: skyline.State) -> skyline.State:
    return skyline.State._make(np.array(field, dtype=np.int64) for field in state)
