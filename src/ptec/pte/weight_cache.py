"""Storing delegates' weights so that XNNPACK's weight cache, which phones have on, gets them right.

- It tells weights apart by their address. In a file that is one buffer, two names must not share their bytes.
- It finds a dynamically quantized layer by its filter alone, although the bias is packed with that.
- It crashes on a float16 weight if the core has no float16 arithmetic. A delegate without named data bypasses it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ptec.pte.delegates import Interface, Interfaces
from ptec.pte.model import Data, Delegate, Executable


def separated(named: Mapping[str, Data]) -> dict[str, Data]:
    """With bytes of its own for each name. The first name for some bytes still shares them with a constant."""
    seen = set()
    result = {}
    for key, data in named.items():
        result[key] = replace(data, digest=f"{data.digest} as {key}") if data.digest in seen else data
        seen.add(data.digest)
    return result


def _inlined(executable: Executable) -> Executable:
    """Each delegate takes its inline form, unless that is no smaller than its share of the named data."""
    delegates = [delegate for method in executable.methods for delegate in method.delegates]
    if not any(delegate.inline for delegate in delegates):
        return executable
    interfaces, named = Interfaces(), executable.named_data

    def keys(delegate: Delegate) -> frozenset[str]:
        return (interfaces.of(delegate) or Interface()).keys

    users = Counter(key for delegate in delegates for key in keys(delegate))
    still_named = users.copy()

    def smaller(delegate: Delegate) -> Delegate:
        if not delegate.inline or not keys(delegate) <= named.keys():  # Its weights may have gone to a `.ptd` file.
            return delegate
        share = sum(named[key].size / users[key] for key in keys(delegate))
        if delegate.inline.size >= delegate.blob.size + share:
            return delegate
        still_named.subtract(keys(delegate))
        return replace(delegate, blob=delegate.inline, inline=None)

    methods = [replace(method, delegates=list(map(smaller, method.delegates))) for method in executable.methods]
    kept = {key: data for key, data in named.items() if still_named[key] or not users[key]}
    return replace(executable, methods=methods, named_data=kept)


def as_stored(executable: Executable) -> Executable:
    """The program in the form that its file has."""
    executable = _inlined(executable)
    return replace(executable, named_data=separated(executable.named_data))


def sharers(addresses: Mapping[str, object]) -> list[list[str]]:
    """The groups of names that have one address."""
    groups: dict[object, list[str]] = {}
    for key in sorted(addresses):
        groups.setdefault(addresses[key], []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def faults(interface: Interface, addresses: Mapping[str, object], biases: dict[str, str | None]) -> Iterator[str]:
    """What the cache gets wrong in one delegate.

    `addresses` tells where each name's bytes are, as far as is known. `biases` gathers those of the delegates so far.
    """
    for group in sharers({key: addresses[key] for key in interface.keys if key in addresses}):
        if interface.filters.intersection(group):  # Equal biases or scales may stand in for each other.
            yield (
                f"has the weights {group[0]} and {group[1]} in the same bytes. Loaded from a buffer with the weight "
                "cache on, as on phones, one layer may run on the other's weights"
            )
    for filter, bias in sorted(interface.dynamic_layers, key=str):
        if biases.setdefault(filter, bias) != bias:
            yield (
                f"has the quantized weight {filter}, which another layer uses with another bias. With the weight cache "
                "on, as on phones, both run on the first one's"
            )
    if interface.keys and interface.has_halves:
        yield (
            "has float16 weights that go through the weight cache. With that on, as on phones, loading crashes on a "
            "core without float16 arithmetic, such as Cortex-A53"
        )
