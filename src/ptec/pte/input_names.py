"""The names of a method's inputs, for which the format has no field.

They are an extra key in the JSON of the inputs' pytree spec. The runtime does not read that, and PyTorch's parser
passes over the key. A name on the tensor itself would make the runtime list the input as an attribute.
"""

import json

from ptec.pte.model import Method

_KEY = "names"


def added(tree: str, names: list[str]) -> str:
    """`tree` is what `treespec_dumps` gives, or is empty if that failed."""
    if not names:
        return tree
    protocol, spec = json.loads(tree) if tree else (None, {})
    return json.dumps([protocol, {**spec, _KEY: names}])


def read(method: Method) -> list[str]:
    """One for each input, or none if the file does not have them."""
    try:
        names = [str(name) for name in json.loads(method.input_tree)[1][_KEY]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return names if len(names) == len(method.inputs) else []
