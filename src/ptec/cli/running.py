"""`ptec run`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ptec import files
from ptec.cli import options
from ptec.cli.terminal import progress, say
from ptec.errors import PtecError
from ptec.pte import reader
from ptec.pte.model import Method
from ptec.pte.text import printable
from ptec.runtime.log import RunError

if TYPE_CHECKING:
    from ptec.runtime.session import Session


def run(
    file: options.File,
    given: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="FILE|SHAPE", help="A .npy, .npz or .pt file, or 2x16. Can be repeated."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the outputs as .npy, .npz or .pt.")
    ] = None,
    method: Annotated[str | None, Option(metavar="NAME", help="The method to call, if not forward.")] = None,
    weights: options.Weights = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, max=2**32 - 1, help="For random inputs and text.")] = None,
    profile: Annotated[bool, Option("--profile", help="Show where the time goes.")] = False,
    source: Annotated[
        str | None, Option("--source", metavar="SOURCE", help="With --profile: the model, to give time by module.")
    ] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Continue this text with a language model.")] = None,
    chat: Annotated[bool, Option("--chat", help="With --prompt: answer it, using the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="With --prompt: when to stop.")] = None,
    temperature: Annotated[float, Option(metavar="T", min=0, help="With --prompt: 0 takes the likeliest.")] = 0.0,
    tokenizer: Annotated[Path | None, Option(metavar="FILE", help="With --prompt: if not beside the file.")] = None,
) -> None:
    """Run a file, with random or given inputs."""
    text_options = {"chat": chat, "max_new_tokens": max_new_tokens, "temperature": temperature, "tokenizer": tokenizer}
    if prompt is None:
        _refuse(text_options, "needs --prompt")
    else:
        _refuse({"input": given, "output": output, "method": method, "profile": profile}, "does not go with --prompt")
    if not profile:
        _refuse({"source": source}, "needs --profile")
    options.require_writable({"--output": output}, [file, weights, *map(Path, given or ())])
    if output and files.suffix(output) not in (".npy", ".npz", ".pt"):
        raise PtecError(f"Cannot tell the format of {output}. End its name with .npy, .npz or .pt.")
    reader.read(file)  # A bad file is refused before the slow imports.
    if prompt is not None:
        _stream(file, prompt, weights=weights, seed=seed, **text_options)
        return
    from ptec.cli import tensors
    from ptec.runtime.session import Session

    session = Session(file, weights, profile=profile)
    chosen = session.method(method)
    inputs, outputs = _call(session, chosen, given or [], seed or 0)
    if output:
        tensors.write(outputs, output)
        say(f"Wrote {output}")
    if profile:
        _profile(session, chosen, inputs, source)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value:
            raise PtecError(f"--{name.replace('_', '-')} {reason}.")


def _stream(file: Path, prompt: str, **settings: Any) -> None:
    from ptec.hf.generation import generate

    for piece in generate(file, prompt, **settings):
        say(piece, end="")
    say()


def _profile(session: "Session", method: Method, inputs: list[Any], source: str | None) -> None:
    from ptec.cli import profiling
    from ptec.runtime.profile import measure

    timings = measure(session, method.name, inputs)
    say(profiling.table("Time by kernel", profiling.by_kernel(timings, method)))
    if source is None:
        say("\nA file keeps no names of modules. For time by module, add --source.")
        return
    with progress(f"Compiling {source} for the names of its modules"):
        origins = profiling.recompiled_origins(session, method, source)
    say(profiling.table("Time by module", profiling.by_module(timings, origins)))


def _call(session: "Session", method: Method, texts: list[str], seed: int) -> tuple[list[Any], list[Any]]:
    from ptec.cli import tensors
    from ptec.runtime.inputs import call_text

    given = tensors.arranged(method, [item for text in texts for item in tensors.read(text)])
    failures = []
    for integer in tensors.integers_to_try(method, given):
        inputs = tensors.completed(method, given, integer, seed)
        started = time.perf_counter()
        try:
            outputs = session.call(method.name, inputs)
        except RunError as error:
            failures.append(error)
            continue
        milliseconds = (time.perf_counter() - started) * 1000
        say(printable(f"{call_text(method.name, inputs)} took {milliseconds:,.1f} ms on its first call"))
        for position, value in enumerate(outputs):
            say(f"  output {position}  {tensors.preview(value)}")
        return inputs, outputs
    hint = " The inputs were made up: give others with --input." if method.inputs and not given else ""
    raise RunError(f"{failures[0]}{hint}")
