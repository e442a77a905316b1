"""Moves what reads the caller's tensors to the front, and what makes the outputs to the end.

Those tensors lie elsewhere on each call. The nodes between use fixed addresses, so can be replayed.
Each output gets memory of its own, with the strides that the plain model gives it.
"""

from collections.abc import Container, Iterable

from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_like, same_order
from fusedconv.graph.ops import Copy, Draw, Fold
from fusedconv.graph.values import TensorSpec, Value
from fusedconv.passes.weights import gather_inputs, gather_outputs

# A copy of this size takes the GPU as long as a launch takes the host.
_BYTES_PER_LAUNCH = 4 * 2**20
_MOST_EARLY_GROWTH = 4  # A node that enlarges an input this much stays where it is.


def _bytes_of(values: Iterable[Value]) -> int:
    return sum(value.spec.nbytes for value in values)


def _worth_launching(graph: Graph) -> int:
    """How many of the first nodes to launch one by one, rather than copy the inputs for them."""
    sizes = {value: _bytes_of([value]) for value in graph.inputs}
    last = {value.root: i for i, node in enumerate(graph.nodes) for value in node.inputs if value}
    made = graph.producers()
    gain = best_gain = best = 0
    for position, node in enumerate(graph.nodes):
        gain -= 0 if node.is_view else _BYTES_PER_LAUNCH
        if any(value in made and not made[value].is_view for value in node.inputs):
            # Otherwise it would move to the front, and need no copy.
            gain += sum(size for value, size in sizes.items() if last.get(value) == position)
        if gain > best_gain:
            best, best_gain = position + 1, gain
    return best


def _swells(node: Node) -> bool:
    """Whether its result would hold much more memory than a copy of its operands."""
    made, read = (_bytes_of(filter(None, values)) for values in (node.results, node.inputs))
    return not node.is_view and made >= _MOST_EARLY_GROWTH * read


def _split_front(graph: Graph) -> tuple[list[Node], list[Node]]:
    inputs, front, rest = set(graph.inputs), list[Node](), list[Node]()
    ready: set[Value | None] = {None, *inputs, *graph.weights, *(n.result for n in graph.folds)}
    copies: dict[Value, Value] = {}
    launched = _worth_launching(graph)
    for position, node in enumerate(graph.nodes):
        given = [value for value in node.inputs if value and value.root in inputs]
        is_free = ready.issuperset(node.inputs) and not node.has_effect
        is_free = is_free and not (rest and _swells(node))
        # A draw is not replayed, as PyTorch's generator must advance.
        if position < launched or type(node.op) is Draw or (is_free and (given or node.is_view)):
            front.append(node)
            if node.is_view:
                ready.update(node.results)
            continue
        for value in given:
            if value not in copies:
                copies[value] = value.like(strides=dense_like(*value.spec[:2]))
                front.append(Node(Copy(), (value,), (copies[value],)))
        if given:
            node.replace_inputs(copies)
        rest.append(node)
    return front, rest


def _postpone_outputs(graph: Graph, direct: Container[Value]) -> None:
    """Moves a node that only makes outputs to the end, unless its inputs would then hold more."""
    users, pinned, made = graph.users(), graph.pinned(), graph.producers()

    def is_final(node: Node) -> bool:
        results = list(filter(None, node.results))
        if node.has_effect or not all(v in direct and not any(users[v]) for v in results):
            return False
        roots = {value.root for value in node.inputs if value}
        is_light = _bytes_of(roots & made.keys()) <= _bytes_of(results)
        return pinned.isdisjoint(roots) and (type(node.op) in (Copy, Fold) or is_light)

    graph.nodes.sort(key=is_final)


def separate_boundaries(graph: Graph, promised: list[TensorSpec], replays: bool) -> Graph:
    direct = {
        value: position
        for position, (value, spec) in enumerate(zip(graph.outputs, promised, strict=True))
        if value.base is None
        and value not in graph.kept
        and (value.spec.dtype, value.spec.device) == (spec.dtype, spec.device)
        and same_order(spec.shape, spec.strides, value.spec.strides)
    }
    _postpone_outputs(graph, direct)
    front, rest = _split_front(graph) if replays else (graph.nodes, [])
    nodes, end = front + rest, len(front) + len(rest)
    # The last nodes write straight into the outputs. Nothing that is replayed may read those.
    written: set[Value] = set() if replays else set(graph.producers())
    while end and (results := set(filter(None, nodes[end - 1].results))) <= direct.keys():
        written |= results
        end -= 1
    for position, spec in enumerate(promised):
        value = graph.outputs[position]
        if value in written and direct.get(value) == position:
            value.spec = spec
        else:
            graph.outputs[position] = Value(spec)
            nodes.append(Node(Copy(), (value,), (graph.outputs[position],)))
    graph.nodes, graph.replayed = nodes, slice(min(len(front), end), end)
    return graph


def gather_small_draws(graph: Graph, draws: Iterable[Node]) -> Graph:
    """Stochastic depth has one in each block, and each would be read by a launch of its own."""
    small = (node.result for node in draws if node.result.spec.nbytes <= _BYTES_PER_LAUNCH)
    return gather_inputs(graph, small)


def gather_small_copies(graph: Graph) -> Graph:
    """Of outputs. Launched one by one, they would take the host longer than they take the GPU."""

    def is_small_copy(node: Node) -> bool:
        source, (shape, strides, *_) = node.inputs[0].spec, node.result.spec
        return source.nbytes <= _BYTES_PER_LAUNCH and same_order(shape, source.strides, strides)

    copies = (node for node in graph.nodes[graph.replayed.stop :] if type(node.op) is Copy)
    return gather_outputs(graph, [node.result for node in copies if is_small_copy(node)], fewest=2)
