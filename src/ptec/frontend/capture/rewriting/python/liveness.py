"""Which variables may still be read after each statement. Only those are carried out of a branch or round a loop."""

from ptec.frontend.capture.rewriting.python.statements import (
    Compound,
    Exit,
    If,
    Jump,
    Live,
    Loop,
    Names,
    Raise,
    Return,
    Statement,
)


def _all_reads(statements: list[Statement]) -> Names:
    found: Names = frozenset()
    for statement in statements:
        found |= statement.reads
        if isinstance(statement, If | Loop):
            found |= _all_reads(statement.body + statement.otherwise)
        elif isinstance(statement, Compound):
            found |= _all_reads([inner for block in statement.blocks for inner in block])
    return found


def on_exit(live: Live, exit: Exit) -> Names:
    by_exit = {Exit.NONE: live.after, Exit.BREAK: live.on_break, Exit.CONTINUE: live.on_continue}
    return by_exit.get(exit, live.on_done) | live.always


def _before_loop(loop: Loop, live: Live) -> Names:
    on_done = note_live(loop.otherwise, live)
    is_for = loop.assign is not None
    head = on_done if is_for else frozenset()
    while True:
        loop.turn = Live(head, live.after, head, on_done, live.always)
        wider = head | (note_live(loop.body, loop.turn) - loop.binds)
        if wider == head:
            return head
        head = wider


def _before_compound(compound: Compound, live: Live) -> Names:
    """An error may leave a block at any point, and go on in another or after them all."""
    needed = _all_reads([compound]) | live.after | live.on_break | live.on_continue
    for block in compound.blocks:
        note_live(block, live._replace(always=live.always | needed))
    return needed


def _before(statement: Statement, live: Live) -> Names:
    match statement:
        case Return() | Raise():
            return frozenset()
        case Jump():
            return on_exit(live, statement.exit)
        case If():
            return note_live(statement.body, live) | note_live(statement.otherwise, live)
        case Loop():
            return _before_loop(statement, live)
        case Compound():
            return _before_compound(statement, live)
    return live.after - statement.binds


def note_live(statements: list[Statement], live: Live) -> Names:
    """Sets `live` on each statement, and gives what is live before the first."""
    for statement in reversed(statements):
        statement.live = live
        live = live._replace(after=_before(statement, live) | statement.reads)
    return live.after
