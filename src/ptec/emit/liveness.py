"""The last node that reads each value, counting that a loop reads outer values until it ends."""

from collections import defaultdict

from ptec import ops
from ptec.ir import Block, Function, Node, Value


class Liveness:
    def __init__(self, function: Function) -> None:
        self.position: dict[Node, int] = {}
        self.last_use: dict[Value, int] = defaultdict(lambda: -1)
        self._visit(function.body)

    def _visit(self, block: Block) -> None:
        for node in (*block, block.end):
            self.position[node] = len(self.position)
            for value in node.inputs:
                self.last_use[value] = self.position[node]
            for region in node.regions:
                self._visit(region)
            if node.op in (ops.LOOP, ops.WHILE):
                for value in node.reads():
                    if self.last_use[value] > self.position[node]:
                        self.last_use[value] = len(self.position)  # Past the end of the body.
