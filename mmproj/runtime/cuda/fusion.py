"""Finding the stretches of row-by-row steps that one kernel can do in one pass over memory."""

import operator

import torch
from torch import fx

from mmproj.runtime.cuda.rows import WHOLE_LINE, Stretch, has_formula


def fused(lowered: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """The same graph, with one call in the place of each stretch whose kernel proves itself."""
    order = _fusable_first(lowered.graph)
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    ends, inside = {}, set[fx.Node]()
    for steps in _stretches(order):
        inputs = list(dict.fromkeys(each for step in steps for each in step.all_input_nodes if each not in steps))
        outputs = [step for step in steps if any(user not in steps for user in step.users)]
        stretch = Stretch(*([step.meta["node"] for step in part] for part in (inputs, steps, outputs)))
        # torch does a lone step on single elements just as fast, and is quicker to call.
        if (len(steps) > 1 or stretch.steps[0].op in WHOLE_LINE) and (kernel := stretch.kernel(device)):
            ends[steps[-1]] = kernel, inputs, outputs
            inside.update(steps)
    for step in order:
        if step in ends:
            kernel, inputs, outputs = ends[step]
            call = graph.create_node("call_function", kernel, tuple(values[each] for each in inputs), name="fused")
            call.meta = step.meta
            for number, output in enumerate(outputs):
                values[output] = graph.call_function(operator.getitem, (call, number))
                values[output].meta = output.meta
        elif step not in inside:
            values[step] = graph.node_copy(step, values.__getitem__)
    return fx.GraphModule({}, graph)


def _is_fusable(step: fx.Node) -> bool:
    return step.op == "call_function" and has_formula(step.meta["node"])


def _fusable_first(graph: fx.Graph) -> list[fx.Node]:
    """The steps, with each fusable one as early as its inputs allow, which puts it beside those that it can join."""
    done = dict.fromkeys(graph.find_nodes(op="placeholder"))

    def take(step: fx.Node) -> None:
        done[step] = None
        for user in step.users:
            if user not in done and _is_fusable(user) and all(each in done for each in user.all_input_nodes):
                take(user)

    for step in graph.nodes:
        if step not in done:
            take(step)
    return list(done)


def _stretches(order: list[fx.Node]) -> list[list[fx.Node]]:
    """A stretch can grow until some other step reads from it. So its kernel can run where its last step stood."""
    growing: list[list[fx.Node]] = []
    finished = []
    for step in order:
        joined = []
        for steps in [steps for steps in growing if any(each in steps for each in step.all_input_nodes)]:
            growing.remove(steps)
            if _is_fusable(step) and step.meta["node"].shape == steps[0].meta["node"].shape:
                joined += steps
            else:
                finished.append(steps)
        if _is_fusable(step):
            growing.append([*joined, step])
    return finished
