"""Records one module's forward as a list of operations, going into its children where it can."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from fusedconv.activations import Activation
from fusedconv.rewrite import layers
from fusedconv.rewrite.guards import Guards
from fusedconv.rewrite.standins import StandIn, Untraceable, Value, sandboxed
from fusedconv.rewrite.values import is_constant, leaves, map_leaves

INPUT, CONV, NORM, ADD, ACT, POOL = "input", "conv", "norm", "add", "act", "pool"
CHILD = "child"  # A call of a module that the trace could not go into.
OTHER = "other"
_MOST_NODES = 100_000


class Node:
    """One operation: `function(*args, **kwargs)`, where an argument may be an earlier node."""

    def __init__(
        self,
        kind: str,
        function: Any = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        module: nn.Module | None = None,
        detail: Any = None,
        mutates: bool = False,
        is_tensor: bool = True,
    ) -> None:
        self.kind, self.function, self.args, self.kwargs = kind, function, args, kwargs or {}
        self.module = module
        self.detail = detail  # An activation, a norm's epsilon or a pool's window.
        self.mutates = mutates  # May modify a tensor that exists already.
        self.is_tensor = is_tensor

    @property
    def inputs(self) -> list["Node"]:
        return nodes_in((self.args, self.kwargs))


def nodes_in(value: Any) -> list[Node]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Node)]


def _to_nodes(value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return leaf._node
        if not is_constant(leaf):
            raise Untraceable(f"passes on a {type(leaf).__name__}")
        return leaf

    return map_leaves(convert, value)


def required_arguments(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [p.name for p in parameters if p.kind in positional and p.default is p.empty]


class Tracer:
    def __init__(self, guards: Guards, trainable: bool) -> None:
        self.guards = guards
        self.nodes: list[Node] = []
        self.tests_for_none = False
        self._trainable = trainable
        self._stand_ins: dict[nn.Module, StandIn] = {}
        self._lent: list[tuple[Any, Any]] = []

    def trace(self, module: nn.Module) -> Any:
        """Fills `nodes` and returns the output, with nodes in place of its tensors."""
        self.guards.class_and_hooks(module)
        args = tuple(self._record(Node(INPUT)) for _ in required_arguments(module))
        return _to_nodes(self._enter(module, args, {}))

    def is_training(self, module: nn.Module) -> bool:
        return self.guards.attribute(module, "training") and self._trainable

    def stand_in(self, module: nn.Module | None) -> StandIn | None:
        return None if module is None else self._stand_ins.setdefault(module, StandIn(self, module))

    def lend(self, container: Any) -> Any:
        """A copy of a module's list or dict, which the forward must leave as it is."""
        self._lent.append((container, copy.copy(container)))
        return self._lent[-1][1]

    def read_tensor(self, module: nn.Module, name: str) -> Value:
        # Not marked as a tensor: only plain ones can answer isinstance in advance.
        return self._record(Node(OTHER, functools.partial(getattr, module, name), is_tensor=False))

    def call_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
        args, kwargs = _to_nodes(args), _to_nodes(kwargs)
        activation = layers.function_activation(function, args, kwargs)
        is_addition = function in layers.ADDITIONS and len(args) == 2 and not kwargs
        gives_size = function is getattr or function is layers.METHODS["size"]
        node = Node(ACT if activation else ADD if is_addition else OTHER, function, args, kwargs)
        node.detail = activation
        node.mutates = layers.modifies_an_argument(function, args, kwargs)
        node.is_tensor = (
            not gives_size
            and not kwargs.get("return_indices")
            and any(source.is_tensor for source in node.inputs)
        )
        return self._record(node)

    def call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_flat = all(isinstance(a, Value) or is_constant(a) for a in (*args, *kwargs.values()))
        if self.guards.call(module):
            count, lent, tests_for_none = len(self.nodes), len(self._lent), self.tests_for_none
            self.tests_for_none = False
            try:
                return self._enter(module, args, kwargs)
            except Untraceable:
                del self.nodes[count:], self._lent[lent:]
            finally:
                self.tests_for_none = tests_for_none
        if not is_flat:
            raise Untraceable(f"gives a {type(module).__name__} a container, which it may change")
        args, kwargs = _to_nodes(args), _to_nodes(kwargs)
        return self._record(
            Node(CHILD, module, args, kwargs, module=module, mutates=True, is_tensor=False)
        )

    def _record(self, node: Node) -> Value:
        if len(self.nodes) >= _MOST_NODES:
            raise Untraceable("is too long")
        self.nodes.append(node)
        return Value(self, node)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_unary = len(args) == 1 and not kwargs and isinstance(args[0], Value)
        if is_unary and (result := self._known_layer(module, args[0])) is not None:
            return result
        forward = inspect.getattr_static(type(module), "forward")
        if not isinstance(forward, FunctionType):
            raise Untraceable("is not a Python function")
        count = len(self.nodes)
        try:
            result = sandboxed(self, forward)(self.stand_in(module), *args, **kwargs)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(f"does something unknown ({type(error).__name__})") from None
        if not all(_is_intact(*pair) for pair in self._lent):
            raise Untraceable("modifies a list or dict of the module")
        given = [leaf._node for leaf in leaves((args, kwargs)) if isinstance(leaf, Value)]
        if self.tests_for_none and any(node.kind == CHILD for node in given + self.nodes[count:]):
            raise Untraceable("tests for None what a child may have returned")
        return result

    def _known_layer(self, module: nn.Module, x: Value) -> Value | None:
        guards, cls = self.guards, type(module)

        def record(kind: str, detail: Any = None, forward: Any = cls.forward) -> Value:
            mutates = kind in (ACT, OTHER) and bool(guards.attribute(module, "inplace"))
            function = functools.partial(forward, module)
            return self._record(
                Node(kind, function, (x._node,), module=module, detail=detail, mutates=mutates)
            )

        if cls is nn.Identity or (cls in layers.DROPOUTS and not self.is_training(module)):
            return x
        if layers.is_convolution(module) and layers.conv_obstacle(module, guards) is None:
            return record(CONV, layers.own_activation(module, guards))
        activation: Activation | None = layers.layer_activation(module, guards)
        if activation is not None:
            return record(ACT, activation)
        if (window := layers.max_pool_window(module, guards)) is not None:
            return record(POOL, window)
        eps = layers.live_norm_eps(module, guards) if self._trainable else None
        eps = layers.norm_eps(module, self.is_training(module), guards) if eps is None else eps
        if eps is not None:
            if layers.class_name(module) != layers.TIMM_NORM_ACT:
                return record(NORM, eps)
            y = record(NORM, eps, nn.BatchNorm2d.forward)
            for name in ("drop", "act"):
                y = self.call_module(guards.entry(module._modules, name), (y,), {})
            return y
        return record(OTHER) if cls in layers.SIMPLE_LAYERS else None


def _is_intact(original: Any, lent: Any) -> bool:
    return (
        all(map(is_constant, lent.items() if isinstance(lent, dict) else lent)) and lent == original
    )
