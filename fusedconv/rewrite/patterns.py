"""Finds conv, batch norm, residual add and activation in a trace, and makes each run one node."""

import functools
from typing import Any

from fusedconv.activations import IDENTITY
from fusedconv.ops.max_pool import max_pool
from fusedconv.rewrite.groups import users_of
from fusedconv.rewrite.steps import ConvPattern
from fusedconv.rewrite.trace import ACT, ADD, CONV, NORM, POOL, Node
from fusedconv.rewrite.training import TrainableConv
from fusedconv.rewrite.values import map_leaves


class _Fuser:
    def __init__(self, nodes: list[Node], output: Any, trainable: bool) -> None:
        self._nodes, self._trainable = nodes, trainable
        self._position = {node: position for position, node in enumerate(nodes)}
        self._users = users_of(nodes, output)
        self._absorbed: set[Node] = set()
        self._fused_at: dict[Node, Node] = {}
        self._renamed: dict[Node, Node] = {}

    def _sole_user(self, node: Node, kind: str) -> Node | None:
        users = self._users[node]
        user = users[0] if len(users) == 1 else None
        if user is None or user.kind != kind or user in self._absorbed:
            return None
        return user if kind == ADD or user.args[0] is node else None

    def _changes_shared_memory(self, node: Node) -> bool:
        if not node.mutates:
            return False
        # An in-place activation of a new tensor that nothing else reads is invisible.
        target = node.args[0] if node.kind == ACT else None
        is_private = (
            target is not None and target.kind in (CONV, NORM) and len(self._users[target]) == 1
        )
        return not is_private

    def _may_absorb(self, conv: Node, norm: Node) -> bool:
        layer: Any = norm.module
        if layer.running_mean is not None and len(layer.running_mean) != len(conv.module.weight):  # type: ignore[union-attr, arg-type]
            return False
        # The norm moves, and the updates of its running statistics must keep their order.
        return not self._trainable or sum(node.module is layer for node in self._nodes) == 1

    def _residual_add(self, conv: Node, tail: Node) -> Node | None:
        add = self._sole_user(tail, ADD)
        if add is None or not all(isinstance(argument, Node) for argument in add.args):
            return None
        if add.mutates and add.args[0] is not tail:
            return None
        # The convolution moves down to the add, so its input must not change on the way.
        between = self._nodes[self._position[conv] + 1 : self._position[add]]
        return None if any(map(self._changes_shared_memory, between)) else add

    def _fuse(self, conv: Node) -> None:
        step = (TrainableConv if self._trainable else ConvPattern)(conv.module)  # type: ignore[arg-type]
        chain, args, place = [conv], conv.args, conv
        step.activation = conv.detail or IDENTITY
        if step.activation == IDENTITY:
            norm = self._sole_user(conv, NORM)
            if norm and self._may_absorb(conv, norm):
                step.norm, step.eps = norm.module, norm.detail
                chain.append(norm)
            if add := self._residual_add(conv, chain[-1]):
                is_first, function = add.args[0] is chain[-1], add.function
                step.add = function if is_first else lambda y, residual: function(residual, y)
                args, place = (*args, add.args[is_first]), add
                chain.append(add)
            if act := self._sole_user(chain[-1], ACT):
                step.activation = act.detail
                chain.append(act)
        self._absorbed.update(chain)
        self._fused_at[place] = self._renamed[chain[-1]] = Node(
            CONV, step, args, module=conv.module
        )

    def rename(self, value: Any) -> Any:
        return map_leaves(lambda v: self._renamed.get(v, v) if isinstance(v, Node) else v, value)

    def run(self) -> list[Node]:
        for node in self._nodes:
            if node.kind == CONV:
                self._fuse(node)
            elif node.kind == POOL:
                node.function = functools.partial(max_pool, window=node.detail)
        kept = [n for n in self._nodes if n in self._fused_at or n not in self._absorbed]
        kept = [self._fused_at.get(node, node) for node in kept]
        for node in kept:
            node.args, node.kwargs = self.rename(node.args), self.rename(node.kwargs)
        return kept


def fuse_patterns(nodes: list[Node], output: Any, trainable: bool) -> tuple[list[Node], Any]:
    fuser = _Fuser(nodes, output, trainable)
    return fuser.run(), fuser.rename(output)
