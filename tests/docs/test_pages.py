"""The manual's examples run, its links lead somewhere, and it keeps up with the options and messages.

A page's Python blocks run in order, in one namespace and an empty folder. One that starts with `# name.py` is also
saved under that name. A comment on the line before a block changes this:

    <!-- needs a download -->   runs only with PTEC_DOWNLOADS=1
    <!-- not run -->            a fragment
    <!-- tested -->             on a console block: each `$ ptec` command in it must succeed
"""

import importlib
import inspect
import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import typer

import ptec as package
from ptec import compile as ptec_compile
from ptec.backends.table import BACKENDS
from ptec.cli.commands import application
from ptec.frontend.importer.registry import RULES
from ptec.hf.tasks import TASKS
from tests.cli.support import ptec  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (.*?) -->\n+)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def examples(page):
    """Each block to run, with its language. Blank lines before it keep the page's line numbers."""
    text = text_of(page)
    for block in BLOCK.finditer(text):
        mark, language, code = block.groups()
        is_skipped = mark == "not run" or (mark == "needs a download" and not os.environ.get("PTEC_DOWNLOADS"))
        if mark == "tested" or (language == "python" and not is_skipped):
            yield language, "\n" * text.count("\n", 0, block.start(3)) + code


@pytest.fixture
def own_tables():
    """An example may add a lowering rule, a task or a backend, which other tests must not see."""
    importlib.import_module("ptec.frontend.rules")
    with mock.patch.dict(RULES), mock.patch.dict(TASKS), mock.patch.dict(BACKENDS):
        yield


@pytest.mark.usefixtures("own_tables")
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, ptec, monkeypatch, tmp_path_factory):  # noqa: F811
    module = ModuleType(f"example_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in examples(page):
        if language == "python":
            if named := re.match(r"\s*# (\w+\.py)\n", code):
                Path(named[1]).write_text(code, encoding="utf-8")
            # Control flow is captured from a function's source.
            (source := tmp_path_factory.mktemp("example") / f"{page.stem}.py").write_text(code, encoding="utf-8")
            exec(compile(code, source, "exec"), vars(module))
        else:
            commands = re.findall(r"^\$ ptec (.*)", code, re.MULTILINE)
            assert commands
            for command in commands:
                ptec(*shlex.split(command, comments=True))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def flags():
    commands = typer.main.get_command(application([])).commands
    return {name: {flag for p in c.params for flag in p.opts if flag.startswith("--")} for name, c in commands.items()}


def test_the_reference_has_every_option():
    parameters = inspect.signature(ptec_compile).parameters.values()
    options = {f"`{p.name}`" for p in parameters if p.kind is p.KEYWORD_ONLY and not p.name.startswith("_")}
    assert {name for name in options.union(*flags().values()) if name not in text_of("reference.md")} == set()


def test_the_reference_has_every_public_name():
    names = [f"`ptec.{name}" for name in package.__all__] + [f"`ptec.hf.{name}" for name in package.hf.__all__]
    names += [f"| `{name}" for name in vars(package.Program) if not name.startswith("_")]
    assert [name for name in names if name not in text_of("reference.md")] == []


def test_commands_in_the_manual_use_real_flags():
    known = flags()
    for page in PAGES:
        for command, rest in re.findall(rf"\bptec ({'|'.join(known)}) ([^`#\n]*)", text_of(page)):
            assert set(re.findall(r"--[\w-]+", rest)) <= known[command], f"{page.name}: ptec {command} {rest}"


def test_quoted_messages_are_the_real_ones():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    source = re.sub(r"""["']\s*\n\s*f?["']""", "", source)  # A message may be split over lines.
    rows = re.findall(r"^\| (`.*?) \|", text_of("errors.md").partition("## What ptec trusts")[0], re.MULTILINE)
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row)]
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
