"""Short ways to name several kernels."""


def qualified(name: str) -> str:
    """A name without a namespace is ATen's."""
    return name if "::" in name else f"aten::{name}"


def patterns(text: str) -> tuple[str, ...]:
    return tuple(map(qualified, text.split()))


def matches(name: str, wanted: tuple[str, ...]) -> bool:
    """Whether the kernel `name` is among `wanted`, where an operator without an overload stands for all of them."""
    return name in wanted or name.partition(".")[0] in wanted
