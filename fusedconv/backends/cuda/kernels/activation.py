"""An activation as the kernels take it: a type that the emitter writes, and its numbers."""

import functools

from fusedconv.activations import GRADIENT_PASSES_AT_LIMIT, Activation, Kind
from fusedconv.backends.cuda.jit.emitter import emit
from fusedconv.backends.cuda.jit.structs import Bool, Number, Struct, just_below, number
from fusedconv.graph.expression import NUMBER, OPERAND, Builder, Symbol

TYPE = "fusedconv::Act"  # What `emitted` defines.


class Settings(Struct):
    alpha: Number
    gain: Number
    limit: Number
    largest_passing: Number
    clamped: Bool


def settings(activation: Activation) -> Settings:
    _, alpha, gain, clamp = activation
    limit = clamp or 0.0
    passing = number(limit) if GRADIENT_PASSES_AT_LIMIT else just_below(limit)
    return Settings(number(alpha), number(gain), number(limit), passing, clamp is not None)


@functools.cache
def emitted(kind: Kind, rough: bool = False) -> str:
    first, second, alpha = Symbol(OPERAND, 0), Symbol(OPERAND, 1), Symbol(NUMBER, 0)
    forward, backward = Builder(), Builder()
    value = forward.expression(forward.activation(kind, first, alpha))
    gradient = backward.expression(backward.activation_gradient(kind, first, second, alpha))
    pieces = {"relu": "kRelu", "leaky_relu": "kLeaky"}.get(kind.name, "kOtherPieces")
    curve = "kSmooth" if kind.smooth else pieces
    names = f"{kind.name}_of", f"{kind.name}_gradient"
    return (
        f"{emit(names[0], value, rough)}{emit(names[1], gradient, rough)}"
        f"using Act = Activation<{', '.join(names)}, Curve::{curve}>;\n"
    )
