"""Replacing the flat traced graph by one whose branches and loops have bodies of their own."""

from collections import defaultdict

import torch
from torch import fx

from ptec.frontend.capture.rewriting.graph.blocks import Block, Check
from ptec.frontend.capture.rewriting.graph.building import Graph, Outline, Unseen
from ptec.frontend.capture.rewriting.graph.pruning import live_items
from ptec.frontend.capture.rewriting.graph.recording import Recorder
from ptec.frontend.capture.rewriting.graph.symbols import Binders
from ptec.frontend.capture.rewriting.graph.writes import refuse_lost_writes
from ptec.frontend.capture.rewriting.stops import Refusal
from ptec.frontend.origins import origin_of

_AUTOCAST = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)


def _drop_switches(root: Block) -> None:
    """Gradients mean nothing here, nor does autocast where it is only turned off."""
    nodes = [item for item in root.walk() if isinstance(item, fx.Node)]
    is_casting = any(node.target is _AUTOCAST[0] and node.args[2] for node in nodes)
    switches = (torch._C._set_grad_enabled, *(() if is_casting else _AUTOCAST))
    dropped = {node for node in nodes if node._erased or node.target in switches}
    for block in root.blocks():
        block.items = [item for item in block.items if item not in dropped]


def _place_facts(recorder: Recorder, nodes: list[fx.Node], binders: Binders) -> None:
    """What operators and `torch._check` need of values from data is checked as soon as those are known."""
    position = {node: at for at, node in enumerate(nodes)}
    following: defaultdict[object, list[Check]] = defaultdict(list)
    facts = [fact.expr for facts in recorder.env.deferred_runtime_asserts.values() for fact in facts]
    for fact in filter(binders.knows, dict.fromkeys(facts)):
        if needed := binders.of(fact):
            last = max(needed, key=position.__getitem__)
            following[last].append(Check(fact, "", last.meta))
    for block in recorder.root.blocks():
        block.items = [x for item in block.items for x in (item, *following.pop(item, ()))]
    recorder.root.items[:0] = [check for checks in following.values() for check in checks]


def _escape(node: fx.Node | None) -> Refusal:
    return Refusal(
        f"A value that is made {origin_of(node) if node else 'somewhere'} under a condition or in a loop is used "
        "after it, by a way that cannot be followed, such as a cache or a closure. Keep it in a variable."
    )


def outline(recorder: Recorder, module: fx.GraphModule) -> None:
    flat, root = module.graph, recorder.whole()
    _drop_switches(root)
    outermost = [node for node in flat.nodes if node.op in ("placeholder", "get_attr")]
    nodes = [*outermost, *(item for item in root.walk() if isinstance(item, fx.Node) and item.op == "call_function")]
    binders = Binders(nodes)
    _place_facts(recorder, nodes, binders)
    live = live_items(root, flat.output_node().all_input_nodes, binders)
    refuse_lost_writes(root, live, flat)
    built = Graph(Outline(binders, live, recorder.fake_mode))
    try:
        built.add_outermost(node for node in outermost if node.op == "placeholder" or node in live)
        built.add(root)
        built.add_outermost([flat.output_node()])
    except Unseen as error:
        raise _escape(*error.args) from None
    for name, body in built.owner.named_children():
        module.add_module(name, body)
    built.graph.set_codegen(flat._codegen)
    module.graph = built.graph
