"""The errors and warnings that a user can cause."""


class PtecError(Exception):
    """The base of every error that a user can cause. Its message names the cause and the fix."""


class BadFileError(PtecError):
    """A file is missing, cut, corrupted or of the wrong kind, or cannot be written."""


class ExportError(PtecError):
    """PyTorch could not capture the model."""


class ShapeError(PtecError):
    """A size has no bound, or cannot stay dynamic."""


class UnsupportedError(PtecError):
    """The target runtime cannot do something that the model needs."""


class MemoryBudgetError(PtecError):
    """The tensors do not fit in the memory allowed."""


class PtecWarning(UserWarning):
    """The model compiles, but probably not as its author meant."""
