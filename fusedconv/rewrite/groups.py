"""Gathers fused convolutions into blocks."""

from collections import defaultdict
from typing import Any

from fusedconv.activations import IDENTITY, RELU
from fusedconv.rewrite.blocks import Block, Member
from fusedconv.rewrite.trace import CONV, Node, nodes_in

# A block's saved tensors are freed together, and DDP gets its gradients together.
_LONGEST_CHAIN = 4

Users = dict[Node, list[Node | None]]


def users_of(nodes: list[Node], output: Any) -> Users:
    """Who reads each node. None stands for the caller."""
    users: Users = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    for source in nodes_in(output):
        users[source].append(None)
    return users


def _is_simple(node: Node) -> bool:
    return node.kind == CONV and node.function.activation in (IDENTITY, RELU)


def _block_ending_at(end: int, nodes: list[Node], users: Users) -> tuple[list[Node], Node] | None:
    """The most nodes just before `end` that lead from one input to it alone, and that input."""
    found = None
    for start in range(end, max(end - _LONGEST_CHAIN - 1, -1), -1):
        members, first = nodes[start : end + 1], nodes[start]
        is_inner = len(first.args) == 1 and len(users[first]) == 1 and users[first][0] in members
        if not _is_simple(first) or not (start == end or is_inner):
            break
        inputs = {source for member in members for source in member.args if source not in members}
        if len(inputs) == 1:
            found = members, inputs.pop()
            if len(nodes[end].args) == 2:
                break
    return found


def _as_member(node: Node, values: list[Node]) -> Member:
    source, *residuals = map(values.index, node.args)
    return Member(node.function, source, residuals[0] if residuals else None)


def gather_blocks(nodes: list[Node], output: Any) -> list[Node]:
    users, kept, end = users_of(nodes, output), [], len(nodes) - 1
    while end >= 0:
        node = nodes[end]
        members, source = _block_ending_at(end, nodes, users) or ([node], None)
        if source is not None:
            node.function = Block([_as_member(member, [source, *members]) for member in members])
            node.args = (source,)
        kept.append(node)
        end -= len(members)
    return kept[::-1]
