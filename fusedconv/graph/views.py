"""Nodes that show a value in another shape."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides, same_order
from fusedconv.graph.operators import call_of
from fusedconv.graph.values import TensorSpec, Value


def _view(target: Any, x: Value, argument: Any, shape: Any, strides: Any) -> Node:
    spec = x.spec._replace(shape=tuple(shape), strides=tuple(strides))
    op = call_of(target, (x,), list(argument), is_view=True)
    return Node(op, (x,), (Value(spec, x.root, x.offset),))


def permuted(x: Value, order: Sequence[int]) -> Node:
    shape, strides = ([each[dim] for dim in order] for each in x.spec[:2])
    return _view(torch.ops.aten.permute.default, x, order, shape, strides)


def reshaped(x: Value, shape: Sequence[int]) -> Node:
    """`x` must be contiguous."""
    return _view(torch.ops.aten.view.default, x, shape, shape, dense_strides(shape, False))


def expanded(x: Value, shape: Sequence[int]) -> Node:
    pairs = zip(*x.spec[:2], shape, strict=True)
    strides = [stride if size == wanted else 0 for size, stride, wanted in pairs]
    return _view(torch.ops.aten.expand.default, x, shape, shape, strides)


def row(table: Value, index: int) -> Node:
    shape, strides, *others = table.spec
    op = call_of(torch.ops.aten.select.int, (table,), 0, index, is_view=True)
    spec = TensorSpec(shape[1:], strides[1:], *others)  # type: ignore[arg-type]
    return Node(op, (table,), (Value(spec, table.root, table.offset + index * strides[0]),))


def is_contiguous(x: Value) -> bool:
    return same_order(*x.spec[:2], dense_strides(x.spec.shape, False))
