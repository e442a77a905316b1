"""Gives each convolution the norm, the residual add and the activation that follow it.

Each must be the only reader of the value before it. A norm or an activation that follows anything
else starts such a chain too, which becomes an `Epilogue` or stays the norm that it is.

In training a chain ends before an activation whose gradient needs a value that it would not write.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fusedconv.activations import IDENTITY, RELU, Activation
from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_like
from fusedconv.graph.ops import (
    FOLD_TERM,
    Call,
    Conv,
    Copy,
    Epilogue,
    Fold,
    GroupNorm,
    LayerNorm,
    LiveNorm,
    Norm,
    NormInputs,
)
from fusedconv.graph.values import TensorSpec, Value

# Takes a weight, gamma, variance and eps. Says whether the scaled weight stays within float16.
MayFold = Callable[[Value, Value | None, Value, float], bool]


def _is_same(value: Value, other: Value) -> bool:
    own, theirs = value.spec, other.spec
    return (own.shape, own.dtype, own.device) == (theirs.shape, theirs.dtype, theirs.device)


def _vector(y: Value, dtype: torch.dtype) -> Value:
    return Value(TensorSpec(y.spec.shape[1:2], (1,), dtype, y.spec.device))


def _wide(y: Value) -> torch.dtype:
    return torch.promote_types(y.spec.dtype, torch.float32)


class _Fuser:
    def __init__(self, graph: Graph, may_fold: MayFold) -> None:
        self._graph, self._may_fold = graph, may_fold
        self._users, self._producers = graph.users(), graph.producers()
        self._pinned, self._weights = graph.pinned(), set(graph.weights)
        self._trains = bool(graph.differentiated)
        self._updates = Counter(v.root for n in graph.nodes if n.has_effect for v in n.inputs if v)
        self._absorbed: set[Node] = set()
        self._replacements: dict[Node, list[Node]] = {}

    def _next(self, value: Value) -> Node | None:
        users = self._users[value]
        user = users[0] if len(users) == 1 else None
        if user is None or user in self._absorbed or not user.results or user.result is None:
            return None
        return user if _is_same(user.result, value) and not user.written else None

    def _uncast(self, value: Value | None) -> Value | None:
        """Folding rounds once, so it starts from the weight before any cast."""
        node = self._producers.get(value)  # type: ignore[arg-type]
        if node and type(node.op) is Copy and node.result not in self._pinned:
            source = node.inputs[0]
            if source.root in self._weights and source.spec.dtype.is_floating_point:
                return source
        return value

    def _takes(self, head: Node, activation: Activation, residual: Value | None = None) -> bool:
        if type(head.op) is LiveNorm:  # Its gradient computes a smooth activation's input again.
            return not (activation.kind.smooth and residual)
        return type(head.op) is GroupNorm or not self._trains or activation in (IDENTITY, RELU)

    def _follow(self, chain: list[Node], may_move: bool) -> tuple[Any, Any, list[str]]:
        """Extends the chain. Returns the residual, the activation, and words for them."""
        residual, activation, words = None, IDENTITY, []
        y = chain[-1].result
        add = self._next(y)
        op = add and add.op
        is_add = type(op) is Call and op.name == "add" and op.kwargs.get("alpha", 1) == 1
        if add and is_add and may_move and len(add.inputs) == 2:
            other = add.inputs[add.inputs[0] is y]
            if _is_same(other, y):
                chain.append(add)
                residual, y, words = other, add.result, ["add"]
        act = self._next(y)
        found = operators.activation_of(act.op) if act else None
        if act and found and self._takes(chain[0], found, residual):
            chain.append(act)
            activation, words = found, [*words, found.kind.name]
        return residual, activation, words

    def _emit(self, chain: list[Node], op: Any, inputs: tuple[Any, ...], folds: list[Node]) -> None:
        layers = tuple(dict.fromkeys(layer for node in chain for layer in node.layers))
        adds = [node for node in chain if type(node.op) is Call and node.op.name == "add"]
        results = chain[-1].result, *chain[0].results[1:]
        fused = Node(op, inputs, results, layers, has_effect=chain[0].has_effect)
        self._absorbed.update(chain)
        self._replacements[(adds or chain)[0]] = [*folds, fused]
        self._producers |= {node.result: node for node in (*folds, fused)}

    def _fuse_conv(self, node: Node, op: Conv) -> None:
        x, weight, bias, scale, residual, mask = node.inputs
        y, chain, folds = node.result, [node], []
        given = {"bias": bias, "scale": scale, "add": residual, "mask": mask}
        words = [word for word, value in given.items() if value]
        activation = op.activation
        is_open = activation == IDENTITY and not (scale or residual or mask)
        is_open = is_open and (bias is None or len(bias.spec.shape) == 1)
        if is_open and (norm := self._next(y)) and type(norm.op) is Norm and norm.inputs[3]:
            (_, mean, gamma, variance, beta), eps = norm.inputs, norm.op.eps
            source: Any = self._uncast(weight)
            scaling = None, gamma, variance, None
            if y.spec.dtype != torch.float16 or self._may_fold(source, gamma, variance, eps):
                weight = weight.like(strides=dense_like(*weight.spec[:2]))
                folds.append(Node(Fold((eps,)), (source, *scaling), (weight,)))
            else:
                scale = _vector(y, _wide(y))
                folds.append(Node(Fold((eps,), fill=1.0), (None, *scaling), (scale,)))
            shifting = self._uncast(bias), mean, gamma, variance, beta
            folds.append(Node(Fold((eps,)), shifting, (bias := _vector(y, y.spec.dtype),)))
            chain.append(norm)
            words.append("batch norm")
        if is_open:
            # To take a residual the convolution moves down to the add, past any write.
            may_move = not any(value and value.root in self._pinned for value in node.inputs)
            residual, activation, more = self._follow(chain, may_move)
            words += more
        elif activation != IDENTITY:
            words.append(activation.kind.name)
        # The kernel that is chosen rounds a training layer's bias only if it has to.
        inputs = x, weight, self._uncast(bias) if self._trains else bias, scale, residual, mask
        if self._takes(node, activation):
            self._emit(
                chain, op._replace(activation=activation, absorbed=tuple(words)), inputs, folds
            )
        else:
            bare = op._replace(activation=IDENTITY, absorbed=tuple(words[:-1]))
            first = Node(bare, inputs, (y.like(),), node.layers)
            epilogue = Epilogue(activation, (words[-1],))
            self._emit(chain, epilogue, (first.result, None, None, None), [first])

    def _fuse_live_norm(self, node: Node, op: LiveNorm) -> None:
        inputs, chain = NormInputs(*node.inputs), [node]
        # Two updates of one norm's statistics must keep their order.
        is_shared = inputs.running_mean and self._updates[inputs.running_mean.root] > 1
        may_move = inputs.x.root not in self._pinned and not is_shared
        residual, activation, words = self._follow(chain, may_move)
        op = op._replace(activation=activation, absorbed=(*op.absorbed, *words))
        self._emit(chain, op, inputs._replace(residual=residual), [])

    def _fuse_group_norm(self, node: Node, op: GroupNorm) -> None:
        (x, gamma, beta, _), chain = node.inputs, [node]
        residual, activation, words = self._follow(chain, may_move=True)
        op = op._replace(activation=activation, absorbed=(*op.absorbed, *words))
        self._emit(chain, op, (x, self._uncast(gamma), self._uncast(beta), residual), [])

    def _terms(self, bias: Value | None) -> tuple[tuple[float, ...], tuple[Any, ...]] | None:
        """A bias as the terms of a `Fold`, if it depends on weights alone."""
        fold = self._producers.get(bias)  # type: ignore[arg-type]
        eps, terms = (0.0,), (self._uncast(bias), *[None] * (FOLD_TERM - 1))
        if fold and type(fold.op) is Fold:
            eps, terms = fold.op.eps, fold.inputs  # type: ignore[assignment]
        is_fixed = all(value is None or value in self._weights for value in terms)
        is_fixed = is_fixed and (bias is None or len(bias.spec.shape) == 1)
        return (eps, terms) if is_fixed and len(eps) == 1 else None

    def _take_shortcut_bias(self, main: Node) -> list[Node]:
        """Moves a shortcut's bias to the convolution that adds it: a bare one has faster plans."""
        x, weight, bias, scale, residual, mask = main.inputs
        shortcut = self._producers.get(residual)
        if not (shortcut and type(shortcut.op) is Conv and len(self._users[residual]) == 1):
            return []
        theirs, is_bare = shortcut.inputs[2], not any(shortcut.inputs[3:])
        if not (theirs and is_bare and _is_same(residual, main.result)):
            return []
        first, second = self._terms(bias), self._terms(theirs)
        if not (first and second) or shortcut.op.activation != IDENTITY:
            return []
        total = _vector(residual, residual.spec.dtype)
        main.inputs = x, weight, total, scale, residual, mask
        shortcut.inputs = *shortcut.inputs[:2], None, None, None, None
        return [Node(Fold(first[0] + second[0]), first[1] + second[1], (total,))]

    def _fuse_norm(self, node: Node, op: Norm) -> None:
        x, mean, gamma, variance, beta = node.inputs
        y, chain = node.result, [node]
        scale, bias = _vector(y, _wide(y)), _vector(y, _wide(y)) if mean else None
        folds = [Node(Fold((op.eps,), fill=1.0), (None, None, gamma, variance, None), (scale,))]
        if bias:
            folds.append(Node(Fold((op.eps,)), (None, mean, gamma, variance, beta), (bias,)))
        residual, activation, words = self._follow(chain, x.root not in self._pinned)
        epilogue = Epilogue(activation, ("batch norm" if mean else "scale", *words))
        self._emit(chain, epilogue, (x, bias, scale, residual), folds)

    def _suits_kernel(self, node: Node) -> bool:
        """Ours saves less than PyTorch's activation, and can always write into the arena."""
        x, y = node.inputs[0], node.result
        is_float = y.spec.dtype.is_floating_point and y.spec.count > 0 and _is_same(x, y)
        return is_float and (self._trains or operators.with_out(node.op.target) is None)  # type: ignore[union-attr]

    def run(self) -> Graph:
        nodes = self._graph.nodes
        for node in nodes:
            if type(node.op) is Conv:
                self._fuse_conv(node, node.op)
        for replacement in () if self._trains else self._replacements.values():
            replacement[-1:-1] = self._take_shortcut_bias(replacement[-1])
        for node in nodes:
            if node in self._absorbed:
                continue
            if type(node.op) is Norm:
                self._fuse_norm(node, node.op)
            elif type(node.op) is LiveNorm:
                self._fuse_live_norm(node, node.op)
            elif type(node.op) is GroupNorm:
                self._fuse_group_norm(node, node.op)
            elif type(node.op) is LayerNorm and self._trains:
                node.inputs = node.inputs[0], *map(self._uncast, node.inputs[1:])
            elif (act := operators.activation_of(node.op)) and self._suits_kernel(node):
                epilogue = Epilogue(act, (act.kind.name,))
                self._emit([node], epilogue, (node.inputs[0], None, None, None), [])
        self._graph.nodes = [
            new
            for node in nodes
            for new in self._replacements.get(node, [] if node in self._absorbed else [node])
        ]
        return self._graph


def fuse(graph: Graph, may_fold: MayFold) -> Graph:
    return _Fuser(graph, may_fold).run()
