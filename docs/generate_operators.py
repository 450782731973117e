"""Rewrites the generated part of operators.md from the compiler's own tables."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ptec.frontend import rules
from ptec.frontend.importer.registry import RULES, Rule
from ptec.target import RELEASES, Target
from ptec.target.caveats import CAVEATS

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Everything below is written by `python docs/generate_operators.py`. -->"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted({name.removeprefix("aten::") for name in names}))


def _section(title: str, description: str, names: Iterable[str]) -> str:
    return f"### {title}\n\n{description}\n\n{textwrap.fill(_listed(names), 120)}\n"


def _module(rule: Rule) -> str:
    return getattr(rule.lower, "func", rule.lower).__module__


def _families() -> list[str]:
    """One section for each module of rules. PyTorch's primitives are left out, since models do not call them."""
    families, complex_names = defaultdict(set), set()
    for name, own in RULES.items():
        namespace, _, operator = name.partition(".")[0].partition("::")
        if namespace == "complex":
            complex_names.add(operator)
        elif namespace != "prims":
            for module in (module for module in map(_module, own) if module.startswith(rules.__name__)):
                families[module].add(f"{namespace}::{operator}")
    sections = [
        _section(
            module.rpartition(".")[2].replace("_", " ").capitalize(),
            str(sys.modules[module].__doc__).partition("\n")[0],
            names,
        )
        for module, names in sorted(families.items())
    ]
    return [*sections, _section("On complex tensors", "These also take complex operands.", complex_names)]


def _kernels() -> list[str]:
    groups = defaultdict(set)
    for kernel in Target(RELEASES[-1]).kernels:
        if kernel.library == "portable" and kernel.functional and kernel.name.startswith("aten::"):
            groups[kernel.since].add(kernel.functional.partition(".")[0])
    return [
        _section(f"Since ExecuTorch {release}", f'With `runtime="{release}"` or later.', names)
        for release, names in sorted(groups.items())
    ]


def _caveats() -> str:
    rows = [f"| {_listed(kernels)} | {text.replace('**', '^')} |" for kernels, text in CAVEATS]
    return "\n".join(["| Kernels | Difference from eager |", "|---|---|", *rows, ""])


def current_page() -> str:
    return "\n".join(
        [
            f"{PAGE.read_text(encoding='utf-8').partition(MARK)[0]}{MARK}\n",
            "## Operators with a rule\n",
            *_families(),
            "## Operators with a kernel\n",
            *_kernels(),
            "## Kernel caveats\n",
            "These hold for the kernels in `Program.operators`. Rules work round several of them.\n",
            _caveats(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
