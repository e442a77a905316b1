"""A 1x1 convolution joined with the depthwise one after it. See include/fusedconv/expansion.cuh.

The addresses are x, the first weight, the first epilogue's operands, the second weight, the second
epilogue's operands, its results, and the moments.
"""

from collections.abc import Iterator

from fusedconv.backends.cuda.choice import Choice
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import PointerField, extended, pointer
from fusedconv.backends.cuda.kernels import depthwise, fused_expression
from fusedconv.backends.cuda.kernels.depthwise import CHUNK_BYTES, OCTET, Demands, Tile, Walk
from fusedconv.backends.cuda.kernels.fused_expression import PER_CHANNEL, PER_TENSOR
from fusedconv.backends.cuda.kernels.occupancy import registers_for
from fusedconv.backends.problem import FusedConv

_OLDEST = 8, 0
_MOST_CHANNELS, _CELLS_AT_ONCE, _MASK_BYTES = 128, 32, 4


def _takes(gpu: Gpu, first: FusedConv, second: FusedConv) -> bool:
    if gpu.capability < _OLDEST or first.prologue or first.powers or first.groups != 1:
        return False
    expanded = [(each.shape, each.dtype) for each in first.epilogue.results]
    return (
        depthwise.has_whole_octets(first)
        and depthwise.takes(gpu, second)
        and second.weight.shape[1] <= OCTET
        and first.x.shape[1] <= _MOST_CHANNELS
        and (first.weight.shape[2:], first.stride, first.padding) == ((1, 1), (1, 1), (0, 0))
        and first.x.shape[2:] == second.x.shape[2:]
        and first.x.dtype == second.x.dtype
        and expanded == [(second.x.shape, second.x.dtype)]
        and fused_expression.is_supported(first.epilogue)
        and all(
            each.extent in (PER_TENSOR, PER_CHANNEL)
            for each in fused_expression.accesses(first.epilogue)
        )
    )


def _walk(gpu: Gpu, first: FusedConv, second: FusedConv, tile: Tile) -> Walk:
    (rows, columns), depth = tile.input_size(second), first.x.shape[1] // OCTET
    rounds, alone = ceil_div(rows * columns, _CELLS_AT_ONCE), depthwise.demands(second, tile)
    needs = Demands(
        alone.shared_bytes + rounds * _CELLS_AT_ONCE * ((depth | 1) * CHUNK_BYTES + _MASK_BYTES),
        alone.registers + 2 * depth + registers_for(first.epilogue),
        alone.cycles + rounds * (tile.octets * (60 + 5 * depth) + 16 * depth),
    )
    return Walk(gpu, first.x, second, tile, needs)


def choices(gpu: Gpu, first: FusedConv, second: FusedConv) -> Iterator[Choice]:
    if _takes(gpu, first, second):
        walks = {tile: _walk(gpu, first, second, tile) for tile in depthwise.tiles(second)}
        yield from depthwise.best_choices(walks)


def can_run(gpu: Gpu, first: FusedConv, second: FusedConv, choice: Choice) -> bool:
    tile = Tile.of(choice)
    is_known = _takes(gpu, first, second) and tile in depthwise.tiles(second)
    return is_known and _walk(gpu, first, second, tile).resident > 0


def moment_parts(gpu: Gpu, first: FusedConv, second: FusedConv, choice: Choice) -> int:
    return _walk(gpu, first, second, Tile.of(choice)).parts


def launch(gpu: Gpu, first: FusedConv, second: FusedConv, choice: Choice) -> Launch:
    walk = _walk(gpu, first, second, Tile.of(choice))
    # The first epilogue stores nothing, like a prologue. The second weight follows its operands.
    activation = fused_expression.bind_prologue(first.epilogue, 2)
    weight = 2 + len(first.epilogue.operands)
    _, epilogue = fused_expression.bind(None, second.epilogue, weight + 1)
    shared = walk.template_arguments(depthwise.window_of(second.weight.shape, second.stride))
    arguments = *shared, first.x.shape[1] // OCTET, activation.type, epilogue.type
    kernel = instance("depthwise::expansion_kernel", *arguments)
    parameters = extended(
        walk.fixed(weight=weight, moments=epilogue.end),
        filters=PointerField(pointer(1)),
        activation=activation.parameters,
        epilogue=epilogue.parameters,
    )
    emitted = activation.emitted + epilogue.emitted
    return walk.launch(Variant("expansion.cuh", kernel, emitted), parameters)
