"""Which releases of torch and executorch go together."""

import importlib.metadata
import importlib.util
import re

from ptec.errors import PtecError

Release = tuple[int, int]

# Each executorch wheel has libraries that link against one torch, which its metadata does not always pin.
# Release 1.5 names no torch, and so is not judged.
_TORCH_FOR: dict[Release, Release] = {(1, 4): (2, 13), (1, 6): (2, 15)}
_ADVICE = (
    "Install a pair that goes together: `pip install torch==2.13.0 executorch==1.4.1` "
    "or `pip install torch==2.15.0 executorch==1.6.0`."
)


def _version(package: str) -> str:
    """Empty for a package without metadata, such as a source checkout."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> Release | None:
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


def check_pair(torch_version: str, executorch_version: str) -> None:
    """Raises if the two are known not to go together. Unknown and newer builds get the benefit of the doubt."""
    torch, executorch = _release(torch_version), _release(executorch_version)
    if torch is None or executorch is None:
        return
    if executorch < min(_TORCH_FOR):
        raise PtecError(f"executorch {executorch_version} is older than any that ptec supports. {_ADVICE}")
    if (wanted := _TORCH_FOR.get(executorch, torch)) != torch:
        raise PtecError(
            f"executorch {executorch_version} needs torch {wanted[0]}.{wanted[1]}, "
            f"but torch {torch_version} is installed. {_ADVICE}"
        )


def require_executorch() -> None:
    """Call before importing executorch: beside the wrong torch it fails with an undefined symbol, or crashes."""
    if importlib.util.find_spec("executorch") is None:
        raise PtecError(f"This needs the executorch package, which is not installed. {_ADVICE}")
    check_pair(_version("torch"), _version("executorch"))
