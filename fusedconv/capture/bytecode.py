"""What each line of a function names, read from its bytecode."""

import dis
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

_OBSTACLES = {
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    "LOAD_NAME": "runs code that is not in a function",
    "LOAD_FROM_DICT_OR_GLOBALS": "runs code that is not in a function",
}
# These lead to objects by ways that `Reach` does not follow.
_BACK_DOORS = {"__globals__", "__closure__", "__subclasses__", "__traceback__", "__builtins__"}
_BACK_DOORS |= {"gi_frame", "__self__"}
_READ_ANY_ATTRIBUTE = {"__dict__", "__getattribute__", "__setattr__", "__getstate__"}
_READ_ANY_ATTRIBUTE |= {"format", "format_map"}  # As in "{0.size}".
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Each loads one value, unlike LOAD_FAST_LOAD_FAST.
_SIMPLE_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL"}
_SIMPLE_LOADS |= {"LOAD_CONST", "LOAD_SMALL_INT"}
_NOISE = ("EXTENDED_ARG", "PRECALL", "NOP")


@dataclass
class Line:
    attributes: set[str] = field(default_factory=set)
    # Each global with the attributes that are read from it at once, as in `torch.nn.functional`.
    globals: list[tuple[str, ...]] = field(default_factory=list)
    reads_any_attribute: bool = False
    obstacle: str | None = None


def _after_attributes(code: list[dis.Instruction], start: int) -> int:
    while code[start].opname in _ATTRIBUTE_LOADS and not code[start].is_jump_target:
        start += 1
    return start


def _literal_name(code: list[dis.Instruction], start: int) -> str | None:
    """The name, if the arguments from `start` on are like `a.b, "name"` or `a.b, "name", c`."""
    if code[start].opname not in _SIMPLE_LOADS:
        return None
    name = _after_attributes(code, start + 1)
    if code[name].opname != "LOAD_CONST" or not isinstance(code[name].argval, str):
        return None
    end = name + 1
    if code[end].opname in _SIMPLE_LOADS:
        end = _after_attributes(code, end + 1)
    is_whole = code[end].opname == "CALL" and code[end].arg == (2 if end == name + 1 else 3)
    return code[name].argval if is_whole else None


@functools.lru_cache(4096)
def lines_of(function: CodeType) -> dict[int | None, Line]:
    instructions = dis.get_instructions(function)
    code = [each for each in instructions if each.opname not in _NOISE or each.is_jump_target]
    lines: dict[int | None, Line] = defaultdict(Line)
    chain_end = 0
    for position, instruction in enumerate(code):
        line = lines[instruction.positions and instruction.positions.lineno]
        operation, name = instruction.opname, instruction.argval
        line.obstacle = line.obstacle or _OBSTACLES.get(operation)
        line.reads_any_attribute |= operation == "MATCH_CLASS"
        if operation == "LOAD_GLOBAL":
            chain_end = _after_attributes(code, position + 1)
            if name in _BY_NAME and (literal := _literal_name(code, position + 1)):
                name = literal
                line.attributes.add(literal)
            else:
                line.globals.append(tuple(each.argval for each in code[position:chain_end]))
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            line.globals.append((name,))
        elif instruction.opcode not in dis.hasname:
            continue
        elif position >= chain_end:
            line.attributes.add(name)
        line.reads_any_attribute |= name in _READ_ANY_ATTRIBUTE
        if name in _BACK_DOORS:
            line.obstacle = f"reads {name}"
    return dict(lines)
