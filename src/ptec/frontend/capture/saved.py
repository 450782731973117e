"""Loading a `.pt2` file."""

import os
import warnings
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from ptec import files
from ptec.errors import BadFileError
from ptec.frontend.capture.patches.tracing import quiet
from ptec.frontend.exclusive import exclusive


@exclusive()
def load_exported(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads what `torch.export.save` wrote. That may unpickle, so the file must be trusted."""
    path = Path(path)
    if not zipfile.is_zipfile(path):
        raise BadFileError(f"{path} is not a whole .pt2 file: it is {files.describe(path)}. Use torch.export.save.")
    try:
        with quiet(), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.export.load(file)
    except Exception as error:  # The loader raises every kind of error on a damaged archive.
        raise BadFileError(
            f"{path} cannot be loaded as an exported program: it is {files.describe(path)}. Write it with "
            f"torch.export.save, in torch {torch.__version__} or older, and import its custom operators first."
        ) from error
