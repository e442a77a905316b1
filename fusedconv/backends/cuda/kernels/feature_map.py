"""What the kernels that read a channels-last map eight channels at a time ask of it."""

from fusedconv.backends.cuda.kernels.fused_expression import DTYPES, LANES
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import TensorSpec


def is_readable(x: TensorSpec) -> bool:
    pitch = pitch_of(x.shape, x.strides)
    if pitch is None or x.dtype not in DTYPES:
        return False
    return x.shape[1] % LANES == pitch % LANES == 0 and x.count > 0 and max(x.count, pitch) < 2**31


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()
