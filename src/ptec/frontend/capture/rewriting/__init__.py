"""Capturing Python's `if`, `for` and `while` where they depend on data or on a dynamic size.

`python` rewrites the functions that make such a test, `running` runs their statements while export traces, and
`graph` cuts what was traced into branches and loops.
"""
