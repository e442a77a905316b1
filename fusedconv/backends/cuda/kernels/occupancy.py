"""How many blocks of a kernel a multiprocessor holds, for a grid that is resident all at once."""

from fusedconv.backends.cuda.jit.launch import Gpu, ceil_div
from fusedconv.backends.problem import Fusion

WARP = 32
_SHARED_KIB = {(7, 5): 64, (8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}
_LEAST_SHARED_KIB, _RESERVED_BYTES = 100, 1024
SCHEDULERS, _REGISTERS_A_LANE = 4, 512
_MOST_WARPS, _MOST_BLOCKS = 32, 16  # On every GPU.


def resident_blocks(gpu: Gpu, warps: int, registers: int, shared_bytes: int) -> int:
    """0 if not even one fits."""
    shared = 1024 * _SHARED_KIB.get(gpu.capability, _LEAST_SHARED_KIB)
    fitting_warps = SCHEDULERS * (_REGISTERS_A_LANE // (8 * ceil_div(registers, 8)))
    by_shared = shared // (128 * ceil_div(shared_bytes, 128) + _RESERVED_BYTES)
    return min(by_shared, min(fitting_warps, _MOST_WARPS) // warps, _MOST_BLOCKS)


def registers_for(epilogue: Fusion) -> int:
    """About what a thread needs for the operands and results of eight channels."""
    return 8 * (len(epilogue.operands) + len(epilogue.results))


def evenly(items: int, most_workers: int) -> int:
    """The fewest workers that take no more rounds than the most would."""
    return ceil_div(items, ceil_div(items, max(most_workers, 1)))
