"""Has every other convolution walk from its last pixel to its first, if its kernel can.

It then begins with the pixels that the one before it wrote last, which are still in L2.
"""

from fusedconv.graph.graph import Graph
from fusedconv.graph.layout import ALIGNED_CHANNELS
from fusedconv.graph.ops import Conv

_FEWEST_BYTES = 16 * 2**20  # Less stays in L2 in either direction.


def alternate_directions(graph: Graph) -> Graph:
    from_end = False
    for node in graph.nodes:
        if type(op := node.op) is Conv:
            x, y = node.inputs[0].spec, node.result.spec
            is_large = (x.count + y.count) * y.dtype.itemsize >= _FEWEST_BYTES
            # The kernels for first layers and depthwise ones only walk forwards.
            from_end = (
                not from_end and is_large and node.inputs[1].spec.shape[1] >= ALIGNED_CHANNELS
            )
            node.op = op._replace(from_end=True) if from_end else op
    return graph
