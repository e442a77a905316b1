"""Parses PTX into the instructions that the interpreter runs.

Each operand becomes a list of registers: numbers and addresses get registers of their own. Calls
are inlined, and a guard on anything but a branch becomes a branch around it.
"""

import collections
import math
import re
import struct

# These follow machine.h.
SPECIAL = (
    "_",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%lanemask_lt", "%cluster_ctarank", "%cluster_nctarank"),
    *("%clusterid.x", "%nclusterid.x"),
)
PARAMETERS, LOCAL, VARIABLES = (space << 60 for space in (2, 3, 4))
SHARED_START = 1024

_FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*\(([^)]*)\)([^{;]*)\{")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(?:@(!?)(\S+)\s+)?([^\s;]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"(?:\.align (\d+)\s+)?\.[a-z]+(\d+)\s+([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*))?"
)
_OUTSIDE = re.compile(r"^(?:\.\w+ )*?\.(global|const|shared) ([^;]*);", re.MULTILINE)


class EmulationError(Exception):
    """A kernel or its launch broke a rule, or used something that the emulator lacks."""


def require(condition, rule):
    if not condition:
        raise EmulationError(rule)


def _bits(text, opcode=""):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        kind = "d" if opcode.endswith("f64") else "f"
        return int.from_bytes(struct.pack(kind, float(text)), "little")
    return int(text.rstrip("U"), 0) % 2**64


class Program:
    def __init__(self, ptx, symbol):
        self._text = text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", ptx)
        self._functions = {found[2]: found for found in _FUNCTION.finditer(text)}
        self._outside = {
            _VARIABLE.search(rest)[3]: (space, rest) for space, rest in _OUTSIDE.findall(text)
        }
        self._registers = {name: i for i, name in enumerate(SPECIAL)}
        self._addresses, self._dynamic_alignment = {}, 16
        self.memory = {0: bytearray(SHARED_START)}
        self.memory |= {space: bytearray() for space in (PARAMETERS, LOCAL, VARIABLES)}
        self.instructions = []  # Each is an opcode, its operands and its text.

        _, _, parameter, directives = self._functions[symbol].groups()
        limit = re.search(r"\.maxntid (\d+)(?:, (\d+), (\d+))?", directives)
        self.thread_limits = [int(side) for side in limit.groups(1)] if limit else [1024]
        blocks = re.search(r"\.minnctapersm (\d+)", directives)
        threads = math.prod(self.thread_limits) * (int(blocks[1]) if blocks else 1)
        self.register_limit = min(2**16 // threads // 8 * 8, 256)  # Before any setmaxnreg.
        self._inline(symbol, dict([self._allocate(PARAMETERS, parameter)]))
        self.instructions.append(("exit", [], "exit"))

        self.memory[0] += bytes(-len(self.memory[0]) % self._dynamic_alignment)
        self.register_count = len(self._registers)
        self.constants = {
            register: len(self.memory[0]) if key is None else key
            for key, register in self._registers.items()
            if key is None or isinstance(key, int)
        }

    def _register(self, key):
        """A number stands for itself, and None for the address of dynamic shared memory."""
        return self._registers.setdefault(key, len(self._registers))

    def _allocate(self, space, declaration):
        alignment, bits, name, count, values = _VARIABLE.search(declaration).groups()
        size, memory = int(bits) // 8, self.memory[space]
        if count == "":
            self._dynamic_alignment = max(self._dynamic_alignment, int(alignment or size))
            return name, None
        memory += bytes(-len(memory) % int(alignment or size))
        address, values = space + len(memory), values.split(",") if values else []
        data = b"".join(_bits(each.strip()).to_bytes(8, "little")[:size] for each in values)
        memory += data.ljust(size * int(count or 1), b"\0")
        return name, address

    def _inline(self, function, symbols):
        scopes = collections.ChainMap()  # Of labels, and of registers' types.

        def declaration_of(name):
            """Its type, and the depth of its scope, since an inner name may hide an outer one."""
            for height, scope in enumerate(scopes.maps):
                if kind := scope.get(name) or scope.get(name.rstrip("0123456789") + "<"):
                    return kind, len(scopes.maps) - height
            return None, None

        def register(name, opcode=""):
            if depth := declaration_of(name)[1]:
                return self._register((function, depth, name))
            if name in SPECIAL:
                return self._register(name)
            if name[0] == "!":
                opposite = self._register((function, name))
                self.instructions.append(("not.pred", [[opposite], [register(name[1:])]], name))
                return opposite
            if name in symbols:
                return self._register(symbols[name])
            if name in self._outside:
                if name not in self._addresses:
                    space, declaration = self._outside[name]
                    space = 0 if space == "shared" else VARIABLES
                    self._addresses[name] = self._allocate(space, declaration)[1]
                return self._register(self._addresses[name])
            try:
                return self._register(32 if name == "WARP_SZ" else _bits(name, opcode))
            except ValueError:
                raise EmulationError(f"unknown operand {name} of {opcode}") from None

        def operand(text, opcode):
            parts = re.findall(r"[^\s,|+{}\[\]]+", text)
            has_no_offset = text[0] == "[" and len(parts) == 1
            return [register(part, opcode) for part in parts + ["0"] * has_no_offset]

        def plain(opcode, texts):
            """Drops a hint to the cache, and marks a cp.async whose last operand is a predicate."""
            if ".L2::cache_hint" in opcode:
                opcode, texts = opcode.replace(".L2::cache_hint", ""), texts[:-1]
            is_copy = opcode.startswith(("cp.async.ca", "cp.async.cg"))
            if is_copy and declaration_of(texts[-1].strip("! "))[0] == ".pred":
                opcode += ".unless"
            return opcode, [operand(each, opcode) for each in texts]

        def branch(target, guard, negated, text):
            """Its operands are the target, and the guard with the value that takes it."""
            condition = [[register(guard)], [int(not negated)]] if guard else []
            self.instructions.append(("bra", [target, *condition], text))

        jumps, end = [], []
        position = self._functions[function].end()
        while True:
            found = _STATEMENT.match(self._text, position)
            position, (brace, label, negated, guard, opcode, rest) = found.end(), found.groups()
            text = found[0].strip()
            if brace == "{":
                scopes = scopes.new_child()
            elif brace == "}":
                if len(scopes.maps) == 1:
                    break
                scopes = scopes.parents
            elif label:
                scopes[label] = len(self.instructions)
            elif opcode == ".reg":
                names = re.findall(r"[\s,]([%\w$]+<?)", rest)
                scopes.update(dict.fromkeys(names, rest.split()[0]))
            elif opcode in (".local", ".param", ".shared"):
                symbols.update([self._allocate(0 if opcode == ".shared" else LOCAL, rest)])
            elif opcode in ("bra", "bra.uni"):
                jumps.append((target := [], scopes, rest.strip()))
                branch(target, guard, negated, text)
            elif opcode == "ret":
                branch(end, guard, negated, text)
            elif opcode != ".pragma":
                after = []
                if guard:
                    branch(after, guard, not negated, text)
                if opcode in ("call", "call.uni"):
                    self._call(rest, symbols)
                else:
                    self.instructions.append((*plain(opcode, _OPERAND.findall(rest)), text))
                after.append(len(self.instructions))
        end.append(len(self.instructions))
        for target, labels, label in jumps:
            target.append(labels[label])

    def _call(self, text, symbols):
        """The callee's parameters and result are the caller's own, under other names."""
        result, name, given = re.match(r"(?:\((.*?)\),)?\s*([^\s,]+)([\s\S]*)", text).groups()
        if name not in self._functions:
            raise EmulationError(f"unknown instruction: call {name}")
        formal = _VARIABLE.findall("{} {}".format(*self._functions[name].group(1, 3)))
        actual = re.findall(r"[\w$]+", f"{result or ''} {given}")
        self._inline(name, {f[2]: symbols[a] for f, a in zip(formal, actual, strict=True)})
