"""Operations that bind symbols, check them, or own regions."""

from ptec.ir import Op, Trait

# Each binds one symbol and checks its range: to the only element of a tensor, or to the attribute `value`.
ITEM = Op("item", traits=Trait.UNIQUE)
BIND = Op("bind", traits=Trait.UNIQUE)
# Fails the call with `message` unless `condition` holds.
GUARD = Op("guard", traits=Trait.EFFECT)

# Two regions without parameters, chosen by `condition`. It binds the sizes that the regions disagree on.
IF = Op("if", traits=Trait.UNIQUE)
# One region, run `count` times with the bound symbol as its index. Operands are the first carried values.
LOOP = Op("loop", traits=Trait.UNIQUE)
# Two regions over the carried values: the test, which yields one boolean, and the body.
WHILE = Op("while", traits=Trait.UNIQUE)
