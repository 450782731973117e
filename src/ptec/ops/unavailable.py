"""A result that cannot be computed. It is refused only if the model goes on to use it."""

from ptec.ir import Op
from ptec.ops.attributes import Unavailable

UNAVAILABLE = Op("unavailable", Unavailable, lambda *, type, operator, reason: type)
