"""A module's traced and fused forward, with the conditions under which it is right."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fusedconv.graph.layout import is_channels_last
from fusedconv.rewrite import bytecode, layers, layout
from fusedconv.rewrite.groups import gather_blocks
from fusedconv.rewrite.guards import Guards
from fusedconv.rewrite.patterns import fuse_patterns
from fusedconv.rewrite.standins import Untraceable
from fusedconv.rewrite.steps import ConvPattern
from fusedconv.rewrite.trace import CHILD, CONV, INPUT, Node, Tracer, nodes_in, required_arguments
from fusedconv.rewrite.values import map_leaves

_Step = tuple[Node, Callable[..., Any], tuple[Node, ...] | None, list[Node]]


class Program:
    """One that is not `trainable` cannot run. It only shows what would be fused in eval mode."""

    def __init__(self, module: nn.Module, trainable: bool = True, grouped: bool = True) -> None:
        self.guards = Guards()
        self.argument_names = required_arguments(module)
        self.failure: str | None = None
        self.nodes: list[Node] = []
        self.output: Any = None
        tracer = Tracer(self.guards, trainable)
        try:
            output = tracer.trace(module)
            self.nodes, self.output = fuse_patterns(tracer.nodes, output, trainable)
            if grouped and trainable:
                self.nodes = gather_blocks(self.nodes, self.output)
        except Untraceable as error:
            self.failure = str(error)
        self._fused = [node.function for node in self.nodes if node.kind == CONV]
        self.convs: list[ConvPattern] = [conv for step in self._fused for conv in step.parts]
        self._inputs = [node for node in self.nodes if node.kind == INPUT]
        last_use = {source: node for node in self.nodes for source in node.inputs}
        self._all_convs = [member for member in module.modules() if isinstance(member, nn.Conv2d)]
        self._traced_ignores_layout = self.failure is None and self._relax_views(last_use)
        self._class_ignores_layout = self._class_is_layout_free(module)
        for node in nodes_in(self.output):
            last_use.pop(node, None)
        self._steps = [_as_step(node, last_use) for node in self.nodes if node.kind != INPUT]

    def _ignores_layout(self, module: nn.Module) -> bool:
        verdicts = [
            self.guards.call(member) and not bytecode.cares_about_layout(member)
            for member in self.guards.tree(module)
        ]
        return all(verdicts)

    def _class_is_layout_free(self, module: nn.Module) -> bool:
        """Whether the class's own forward may run in a region. Hooks on `module` lie outside it."""
        if self.failure is None:
            return (
                False  # Not worth guarding: it runs only for calls that the trace does not cover.
            )
        self.guards.contents(module._modules)
        children = [self._ignores_layout(child) for child in module.children()]
        return all(children) and not bytecode.cares_about_layout(module)

    def _relax_views(self, last_use: dict[Node, Node]) -> bool:
        """Lets views copy where nothing could tell. Returns whether a region may open."""
        outputs, verdicts = nodes_in(self.output), []
        for node in self.nodes:
            if node.kind == CHILD:
                verdicts.append(self._ignores_layout(node.function))
            elif node.function is layers.METHODS["view"]:
                node.function, source = layout.view_in_any_layout, node.args[0]
                verdicts.append(last_use[source] is node and source not in outputs)
        return all(verdicts)

    def is_valid(self) -> bool:
        return self.guards.hold()

    def opens_region(self, traced: bool, arguments: Sequence[Any]) -> bool:
        """Not for one convolution alone, and not where the model is channels-last by itself."""
        ignores_layout = self._traced_ignores_layout if traced else self._class_ignores_layout
        if not ignores_layout or len(self._all_convs) < 2:
            return False
        weight = self._all_convs[0]._parameters.get("weight")
        return not any(isinstance(t, Tensor) and is_channels_last(t) for t in (*arguments, weight))

    def run(self, arguments: Sequence[Tensor]) -> Any:
        values: dict[Node, Any] = dict(zip(self._inputs, arguments, strict=True))

        def fetch(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Node) else leaf

        for node, function, sources, dead in self._steps:
            if sources is not None:
                values[node] = function(*[values[source] for source in sources])
            else:
                values[node] = function(
                    *map_leaves(fetch, node.args), **map_leaves(fetch, node.kwargs)
                )
            for source in dead:
                del values[source]
        return map_leaves(fetch, self.output)


def _as_step(node: Node, last_use: dict[Node, Node]) -> _Step:
    is_simple = not node.kwargs and all(isinstance(argument, Node) for argument in node.args)
    dead = [source for source in dict.fromkeys(node.inputs) if last_use.get(source) is node]
    return node, node.function, node.args if is_simple else None, dead
