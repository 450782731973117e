"""Ways to end a trace. They are no Exceptions, so that a model's `except Exception` does not swallow them."""


class Stop(BaseException):
    pass


class Again(Stop):
    """The plan has changed, and the trace must start afresh."""


class Refusal(Stop):
    """The message names the line, the cause and the fix."""


class Certain(Exception):
    """Eager raises an error here too, so on a path of its own this becomes a guard."""
