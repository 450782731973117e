"""A result that cannot be computed. It is refused only if the model goes on to use it."""

from ptec.ir import Op

UNAVAILABLE = Op("unavailable", lambda *, type, operator, reason: type)
