"""`ptec run`."""

import json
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
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="Text for an hf: model. Can be repeated.")] = None,
    context: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The second text of a pair, such as a passage. Can be repeated.")
    ] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="An image for an hf: model.")] = None,
    audio: Annotated[Path | None, Option(metavar="FILE", help="A clip for an hf: model.")] = None,
    language: Annotated[str | None, Option(metavar="CODE", help="That of the clip, or to translate into.")] = None,
    threshold: Annotated[
        float | None, Option(metavar="SCORE", min=0, max=1, help="The least score of a detection. By default 0.5.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="With --prompt: answer it, using the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="When to stop generating.")] = None,
    temperature: Annotated[float, Option(metavar="T", min=0, help="When generating: 0 takes the likeliest.")] = 0.0,
    tokenizer: Annotated[Path | None, Option(metavar="FILE", help="The tokenizer, if not beside the file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run a file, on text, an image or a clip, or with random or given tensors."""
    settings: dict[str, Any] = {
        "context": tuple(context or ()),
        "language": language,
        "threshold": threshold,
        "chat": chat,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "tokenizer": tokenizer,
    }
    media: dict[str, Any] = {"prompt": tuple(prompt or ()), "image": image, "audio": audio}
    medium = next((name for name, value in media.items() if value), None)
    if medium:
        _refuse({"input": given, "method": method, "profile": profile}, f"does not go with --{medium}")
    else:
        _refuse(settings, "needs --prompt, --image or --audio")
    if profile:
        _refuse({"json": as_json}, "does not go with --profile")
    else:
        _refuse({"source": source}, "needs --profile")
    options.require_writable({"--output": output}, [file, weights, image, audio, tokenizer, *map(Path, given or ())])
    if output and not medium and files.suffix(output) not in (".npy", ".npz", ".pt"):
        raise PtecError(f"Cannot tell the format of {output}. End its name with .npy, .npz or .pt.")
    reader.read(file)  # A bad file is refused before the slow imports.
    if medium:
        _use(file, as_json, weights=weights, output=output, seed=seed, **media, **settings)
        return
    from ptec.cli import tensors
    from ptec.runtime.session import Session

    session = Session(file, weights, profile=profile)
    chosen = session.method(method)
    inputs, outputs = _call(session, chosen, given or [], seed or 0, quiet=as_json)
    if output:
        tensors.write(outputs, output)
    if as_json:
        _say_json({"method": chosen.name, "outputs": list(map(tensors.as_lists, outputs))})
    elif output:
        say(f"Wrote {output}")
    if profile:
        _profile(session, chosen, inputs, source)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value or (name == "threshold" and value is not None):
            raise PtecError(f"--{name.replace('_', '-')} {reason}.")


def _use(file: Path, as_json: bool, **given: Any) -> None:
    with progress(f"Running {file}") as show:
        from ptec.hf import uses

        answer = uses.answer(uses.Request(file, show_step=show, **given))
    if as_json:
        _say_json({"text": "".join(answer.pieces)} if answer.data is None else answer.data)
        return
    for piece in answer.pieces:
        say(piece, end="")
    say()


def _say_json(data: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""
    say(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None)))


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


def _call(session: "Session", method: Method, texts: list[str], seed: int, quiet: bool) -> tuple[list[Any], list[Any]]:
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
        if quiet:
            return inputs, outputs
        milliseconds = (time.perf_counter() - started) * 1000
        say(printable(f"{call_text(method.name, inputs)} took {milliseconds:,.1f} ms on its first call"))
        for position, value in enumerate(outputs):
            say(f"  output {position}  {tensors.preview(value)}")
        return inputs, outputs
    hint = " The inputs were made up: give others with --input." if method.inputs and not given else ""
    raise RunError(f"{failures[0]}{hint}")
