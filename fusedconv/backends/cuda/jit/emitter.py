"""Writes an expression as C++, for any kernel to take as a template argument.

The text holds only our own formulas, and symbols and numbers that are written here.
"""

import functools

from fusedconv.graph.expression import FORMULAS, TERM, Expression, Symbol


def _text(argument: Symbol | float) -> str:
    if not isinstance(argument, Symbol):
        return f"F({float(argument)!r})"
    kind, position = argument
    return f"t{position:d}" if kind == TERM else f"{kind}[{position:d}]"


def _formula(operator: str, arguments: tuple[Symbol | float, ...]) -> str:
    wrapper = "rewritten({})" if operator.startswith("as_") else "{}"  # See formulas.cuh.
    return FORMULAS[operator].format(*(wrapper.format(_text(each)) for each in arguments))


@functools.lru_cache(1024)
def emit(name: str, expression: Expression, rough: bool = False) -> str:
    """A struct whose `apply` takes the operands and the numbers, and fills in the results.

    `rough` allows faster functions, whose error a result of 16 bits does not show.
    """
    terms = (f"    const F t{i} = {_formula(*term)};\n" for i, term in enumerate(expression.terms))
    results = (f"    y[{i}] = {_text(result)};\n" for i, result in enumerate(expression.results))
    return (
        f"struct {name} {{\n"
        f"  static constexpr bool kRough = {str(rough).lower()};\n"
        "  template <class F>\n"
        "  static __device__ __forceinline__ void apply(const F* x, const F* n, F* y) {\n"
        f"{''.join((*terms, *results))}"
        "  }\n"
        "};\n"
    )
