"""Builds the interpreter, and runs a launch on it after the checks that the driver would make."""

import ctypes
import functools
import hashlib
import math
import os
import platform
import subprocess
from array import array
from pathlib import Path

from fusedconv.backends.cuda.jit import compiler, nvrtc
from fusedconv.backends.cuda.jit.structs import PointerField, TensorMap, offsets_of
from tests.emulator import ptx, tensor_maps
from tests.emulator.ptx import require

_HERE = Path(__file__).parent
_COMPILE = "c++ -std=c++17 -O2 -march=native -ffp-contract=off -frounding-math -shared -fPIC"
_SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


@functools.cache
def _library():
    sources = [path.read_bytes() for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])]
    key = hashlib.sha256(repr((sources, _COMPILE, platform.node())).encode()).hexdigest()[:16]
    path = _HERE.parents[1] / "build" / "emulator" / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*_COMPILE.split(), _HERE / "interpreter.cpp", "-o", partial], check=True)
        partial.replace(path)
    library = ctypes.CDLL(str(path))
    library.load.restype = library.run.restype = ctypes.c_char_p
    return library


def _words(values):
    return array("Q", values).tobytes()


def ptx_of(variant, capability):
    target = "compute_{}{}".format(*capability) + "a" * (capability == compiler.HOPPER)
    options = f"-arch={target}", *compiler._options(capability)[1:]
    kernel = f"fusedconv::{variant.kernel}"
    return nvrtc.compile_kernel(variant.source, kernel, compiler._headers(), options)


@functools.cache
def load(variant, capability):
    """The parsed program, and the interpreter's handle of it."""
    symbol, image, _ = ptx_of(variant, capability)
    program = ptx.Program(image.decode(), symbol)
    variables = bytes(program.memory[ptx.VARIABLES])
    words = [program.register_count, program.register_limit]
    words += len(program.memory[ptx.LOCAL]), len(variables)
    words += [len(program.constants), *(n for pair in program.constants.items() for n in pair)]
    texts = []
    for opcode, operands, text in program.instructions:
        texts.append(f"{opcode}\n{' '.join(text.split())}\n")
        words.append(len(operands))
        for registers in operands:
            words += len(registers), *registers
    handle = ctypes.c_void_p()
    error = _library().load(_words(words), "".join(texts).encode(), variables, ctypes.byref(handle))
    require(not error, error and f"{variant.kernel}: {error.decode()}")
    return program, handle


def _resolve(recipe, addresses):
    argument, offset = divmod(recipe, 2**56)
    base = addresses[argument - 1] if argument else 0
    return base and base + offset


def _filled(parameters, addresses):
    """As csrc/launch.h does."""
    kind, filled = type(parameters), bytearray(parameters)
    for at in offsets_of(kind, PointerField):
        field = ctypes.c_uint64.from_buffer(filled, at)
        field.value = _resolve(field.value, addresses)
    for at in offsets_of(kind, TensorMap):
        recipe = TensorMap.from_buffer_copy(filled, at)
        fields = {name: getattr(recipe, name) for name, _ in recipe._fields_ if name != "_padding"}
        address = _resolve(fields.pop("data").value, addresses)
        encoded = tensor_maps.encode(address, **fields) if address else b""
        filled[at : at + tensor_maps.BYTES] = encoded.ljust(tensor_maps.BYTES, b"\0")
    return bytes(filled)


def run(launch, capability, addresses, ranges, reverse):
    """It may touch only `ranges`, as (start, end). Returns how many instructions threads ran."""
    program, handle = load(launch.variant, capability)
    grid, block = ((*sides, 1, 1)[:3] for sides in (launch.grid, launch.block))
    parameters, cluster = _filled(launch.parameters, addresses), launch.cluster
    shared_end = len(program.memory[0]) + launch.shared_bytes
    require(min(*grid, *block) > 0, f"the grid {grid} or the block {block} is empty")
    require(grid[0] < 2**31 and max(grid[1:]) < 2**16, f"the grid {grid} is too large")
    require(
        math.prod(block) <= math.prod(program.thread_limits) and block[2] <= 64,
        f"the block {block} is too large",
    )
    require(
        cluster <= (8 if capability >= compiler.HOPPER else 1) and grid[0] % cluster == 0,
        f"a cluster of {cluster} does not suit the grid {grid} or the GPU",
    )
    require(
        shared_end - ptx.SHARED_START <= 1024 * _SHARED_KIB.get(capability, 99),
        "the block needs more shared memory than this GPU has",
    )
    require(
        len(parameters) == len(program.memory[ptx.PARAMETERS]) <= 4096,
        "the parameters must have the size of the kernel's struct, and at most 4096 bytes",
    )
    words = [*grid, *block, cluster, shared_end, reverse, len(parameters), len(ranges)]
    words += (bound for each in ranges for bound in each)
    count = ctypes.c_uint64()
    error = _library().run(handle, _words(words), parameters, ctypes.byref(count))
    require(not error, error and f"{launch.variant.kernel}: {error.decode()}")
    return count.value
