"""Instructions and forms that the kernels' tests miss, and the faults that must be caught.

A test that takes `gpu_like` also holds the emulator's reading of an instruction against a GPU.
"""

import ctypes
import math
from contextlib import nullcontext
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.jit.compiler import Variant
from fusedconv.backends.cuda.jit.launch import Launch, Launcher, gpu_of
from fusedconv.backends.cuda.jit.structs import Pointer, Struct, TensorMap, pointer
from tests.emulator import EmulationError, emulating, tensor_maps
from tests.helpers import BFLOAT, FLOAT, HALF, assert_close, needs_hopper, noise

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
Encoded = ctypes.c_ubyte * tensor_maps.BYTES


class Arguments(Struct):
    map: TensorMap
    encoded: Annotated[bytes, Encoded]  # A map that no recipe describes.
    x: Pointer
    y: Pointer
    numbers: Annotated[tuple, ctypes.c_int64 * 6]


SNIPPET = """
using namespace hopper;
struct Arguments { Tiles map, encoded; const uint32_t* x; uint32_t* y; int64_t n[6]; };
__global__ void __launch_bounds__(384) snippet(const __grid_constant__ Arguments p) {
  __shared__ __align__(1024) uint32_t shared[8192];
  const uint32_t base = __cvta_generic_to_shared(shared), t = threadIdx.x, *x = p.x;
  const Barrier done{base + 32760};
  uint32_t* y = p.y;
  %s
}
"""


def run_snippet(code, x, y, threads=32, tensor_map=None, encoded=b"", numbers=(), blocks=1):
    maps = tensor_map or TensorMap(), Encoded(*encoded)
    arguments = Arguments(*maps, pointer(0), pointer(1), tuple(numbers))
    variant = Variant("hopper/copies.cuh", "snippet", SNIPPET % code)
    launch = Launch(variant, arguments, (blocks,), (threads,), cluster=blocks, early=False)
    Launcher(gpu_of(x.get_device()), [launch]).launch([x.data_ptr(), y.data_ptr()])
    return y.cpu()


@needs_hopper
@pytest.mark.parametrize("dtype, name", [(HALF, "f16"), (BFLOAT, "bf16")])
def test_a_warps_matrix_products(gpu_like, dtype, name):
    """x has a 16 x 16 matrix and then a 16 x 8 one. The second product repeats half of the sum."""
    code = """
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :: "r"(base + 16 * t), "l"(x + 4 * t));
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2; cp.async.wait_all;"
                   :: "r"(base + 512 + 8 * t), "l"(x + 128 + 2 * t), "r"(t == 31 ? 2 : 8));
      __syncwarp();
      const Fragment a = load_fragment<false>(base + t % 16 * 32 + t / 16 * 16);
      uint32_t b[2];
      asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                   : "=r"(b[0]) : "r"(base + 512 + t * 16));
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(b[1]) : "r"(shared[160 + t]));
      float d[4] = {};
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.T.T.f32 "
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          "mma.sync.aligned.m16n8k8.row.col.f32.T.T.f32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : FC_LEFT, "r"(b[0]), "r"(b[1]));
      for (int i = 0; i < 4; ++i) y[i / 2 * 64 + 2 * t + i % 2] = __float_as_uint(d[i]);
    """.replace(".T.T", f".{name}.{name}")
    x = noise(384, dtype=dtype)
    a, b = x[:256].view(16, 16).double(), x[256:].view(16, 8).double()
    b[-1, -3:] = 0
    y = run_snippet(code, x.to(gpu_like.device), torch.empty(16, 8, device=gpu_like.device))
    assert_close(y, a @ b + a[:, :8] @ b[:8])


@pytest.mark.parametrize(
    "code, message",
    [
        ("*(uint2*)(y + 2 * t) = *(const uint2*)(x + 1);", "misaligned access"),
        ("y[t + 33] = 0;", "outside every tensor"),
        ("y[t] = *(x + t - 1);", "outside every tensor"),
        (
            "y[t] = *shared_pointer<volatile uint32_t>(base + 32700 + 4 * t);",
            "outside shared memory",
        ),
        ('asm volatile("bar.sync 1, 64;");', "deadlock"),
        (
            "Barrier b{base}; if (t == 0) b.init(33); __syncwarp(); b.arrive(); b.wait(0);",
            "deadlock",
        ),
        ("done.wait(1);", "nothing has initialised"),
        ("y[t] = __sad(x[t], t, 1);", "unknown instruction: sad.s32"),
        ("y[t] = __float_as_uint(__fmaf_rn(1, 2, 3)); __trap();", "trap"),
    ],
)
def test_a_fault_is_caught(code, message):
    with emulating(), pytest.raises(EmulationError, match=message):
        run_snippet(code, torch.zeros(64), torch.zeros(64))


@pytest.mark.parametrize(
    "barrier, source, reverse",
    [
        ("__syncthreads();", "t | 32", False),
        ("__syncthreads();", "t % 32", True),
        ("__syncwarp();", "t & 32", True),
    ],
)
def test_a_missing_barrier_shows_in_one_of_the_orders(barrier, source, reverse):
    x, code = noise(64), "shared[t] = x[t]; {} y[t] = shared[{}];"
    with emulating(reverse=reverse):
        right, wrong = (
            run_snippet(code.format(each, source), x, torch.zeros(64), 64) for each in (barrier, "")
        )
    assert torch.isin(right, x).all()
    assert wrong.isnan().any()


COPY = """
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
               :: "r"(base + 4 * t), "l"(x + t) : "memory");
"""
TILE_LOAD = """
  if (t == 0) done.init(1), done.arrive_expecting(128), p.map.load(base, done, 0, 0);
  __syncwarp();
"""
BULK_LOAD = """
  if (t == 0) {
    done.init(1), done.arrive_expecting(128);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], 128, [%2];" :: "r"(base), "l"(x), "r"(done.address) : "memory");
  }
  __syncwarp();
"""
COPY_THAT_ARRIVES = f"""
  if (t == 0) done.init(32);
  __syncwarp();
  {COPY}
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(done.address) : "memory");
"""


def row_map(offset=0, stride=128, rows=1):
    return TensorMap(
        pointer(0, offset), (stride,), (64, 1), (64, rows), (1, 1), rank=2, swizzle=128
    )


@pytest.mark.parametrize(
    "begin, wait",
    [
        (COPY, 'asm volatile("cp.async.wait_group 0;" ::: "memory");'),
        *((begin, "done.wait(0);") for begin in (TILE_LOAD, BULK_LOAD, COPY_THAT_ARRIVES)),
    ],
    ids=["cp.async", "tile", "bulk", "cp.async with a barrier"],
)
def test_a_copy_lands_only_when_it_is_awaited(begin, wait):
    code = f"shared[t] = 0; __syncwarp(); {begin} y[t] = shared[t]; {wait} y[32 + t] = shared[t];"
    with emulating():
        early, late = run_snippet(code, x := noise(32), torch.zeros(2, 32), tensor_map=row_map())
    assert early.isnan().all()
    assert torch.equal(late, x)


@pytest.mark.parametrize(
    "changes, message",
    [({"offset": 8}, "address"), ({"stride": 136}, "strides"), ({"rows": 257}, "box")],
)
def test_a_tensor_map_that_the_driver_would_refuse(changes, message):
    with emulating(), pytest.raises(EmulationError, match=message):
        run_snippet("", torch.zeros(64), torch.zeros(64), tensor_map=row_map(**changes))


@pytest.mark.parametrize("most, hangs", [(232, False), (240, True)])
def test_warps_cannot_take_more_registers_than_others_give_up(most, hangs):
    code = f"""
      if (t < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      else asm volatile("setmaxnreg.inc.sync.aligned.u32 {most};");
      y[t] = x[t];
    """
    x, y = noise(384), torch.zeros(384)
    with emulating(), pytest.raises(EmulationError, match="deadlock") if hangs else nullcontext():
        assert torch.equal(run_snippet(code, x, y, 384), x)


@needs_hopper
@pytest.mark.parametrize(
    "instruction, operands, expected",
    [
        ("cvt.rn.f16x2.f32 %0, %1, %2", (0x477FF000, 0x33000001), 0x7C000001),
        ("cvt.rz.f16x2.f32 %0, %1, %2", (0x49800000, 0xBF803FFF), 0x7BFFBC01),
        ("cvt.rn.relu.bf16x2.f32 %0, %1, %2", (0xBF800000, 0x3F818000), 0x00003F82),
        ("cvt.rna.tf32.f32 %0, %1", (0x3F801000,), 0x3F802000),
        ("cvt.rzi.s32.f32 %0, %1", (0xDF000000,), 0x80000000),
        ("fma.rn.f16x2 %0, %1, %2, %3", (0x40003C00, 0x4200C000, 0x3C003800), 0x4700BE00),
        ("fma.rn.relu.bf16x2 %0, %1, %2, %3", (0x40003F80, 0x4040C000, 0), 0x40C00000),
        ("max.f16x2 %0, %1, %2", (0x7FFF3C00, 0x40004200), 0x40004200),
        ("min.NaN.bf16x2 %0, %1, %2", (0x7FFF3F80, 0x40004040), 0x7FFF3F80),
        ("abs.f16x2 %0, %1", (0xBC004000,), 0x3C004000),
        ("ex2.approx.f16x2 %0, %1", (0xFC000000,), 0x00003C00),
        ("tanh.approx.bf16x2 %0, %1", (0xFF800000,), 0xBF800000),
        ("prmt.b32 %0, %1, %2, %3", (0x83828180, 0x07060504, 0x9C25), 0xFF008205),
        ("bfe.s32 %0, %1, %2, %3", (0x00000A50, 8, 4), 0xFFFFFFFA),
        ("bfi.b32 %0, %1, %2, %3, 8", (0x1234, 0xFFFFFFFF, 4), 0xFFFFF34F),
        ("lop3.b32 %0, %1, %2, %3, 0xCA", (0xFF00FF00, 0x12345678, 0x9ABCDEF0), 0x12BC56F0),
        ("shf.l.wrap.b32 %0, %1, %2, %3", (0xAB000000, 0x12345678, 40), 0x345678AB),
        ("redux.sync.add.u32 %0, %1, -1", (3,), 96),
    ],
)
def test_an_instructions_bits(gpu_like, instruction, operands, expected):
    code = f'asm("{instruction};" : "=r"(*y) : "r"(x[0]), "r"(x[1]), "r"(x[2]));'
    x = torch.tensor((*operands, 0, 0), dtype=torch.uint32, device=gpu_like.device)
    assert run_snippet(code, x, torch.empty_like(x))[0].item() == expected


@needs_hopper
def test_atomics_and_a_copy_that_a_predicate_skips(gpu_like):
    code = """
      asm volatile("{ .reg .pred odd; setp.ne.u32 odd, %2, 0;"
                   "cp.async.ca.shared.global [%0], [%1], 4, odd; cp.async.wait_all; }"
                   :: "r"(base + 4 * t), "l"(x + t), "r"(t % 2) : "memory");
      const float value = __uint_as_float(shared[t]);
      atomicAdd((float*)y + 2, value);
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(y), "f"(1.f), "f"(-value));
    """
    x = torch.arange(64.0, device=gpu_like.device)
    assert run_snippet(code, x, x.new_zeros(3), 64).tolist() == [64, -992, 992]


def swizzled(image, span):
    """Permutes the 16-byte pieces of a tensor that starts at a multiple of 1,024 bytes."""
    pieces = image.contiguous().view(torch.uint8).view(-1, 16)
    places = torch.arange(len(pieces))
    return pieces[places ^ (places // 8 % max(span // 16, 1))].view(image.dtype).flatten()


def operand_in_shared_memory(matrix, span, is_transposed, start):
    """Its image, and its descriptor less the address of shared memory."""
    per_row = max(span, 16) // matrix.itemsize
    stored = matrix.T if is_transposed else matrix
    stored = F.pad(stored, (0, -stored.shape[1] % per_row), value=math.nan)
    image = swizzled(stored.unflatten(1, (-1, per_row)).transpose(0, 1), span)
    across, down = len(stored) * max(span, 16), 8 * max(span, 16)
    leading, stride = (down, across) if is_transposed and not span else (across, down)
    mode = {0: 0, 128: 1, 64: -2, 32: -1}[span]  # The top two bits of a signed number.
    descriptor = mode << 62 | stride // 16 << 32 | leading // 16 << 16 | start // 16
    return F.pad(image, (0, 2**14 // matrix.itemsize - len(image))), descriptor


def product_code(columns, types="k16.f32.f16.f16", flags="1, 1, 0, 0", before_the_wait=""):
    sums = range(columns // 2)
    return f"""
      for (int i = t; i < 8192; i += 128) shared[i] = x[i];
      settle_shared_memory();
      __syncthreads();
      float d[{len(sums)}];
      begin_products();
      for (int i = 0; i < 2; ++i) {{
        asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, %{len(sums) + 2}, 0;"
                     "wgmma.mma_async.sync.aligned.m64n{columns}{types} "
                     "{{{", ".join(f"%{i}" for i in sums)}}}, %{len(sums)}, %{len(sums) + 1}, "
                     "adds, {flags}; }}"
                     : {", ".join(f'"+f"(d[{i}])' for i in sums)}
                     : "l"(p.n[0] + base / 16), "l"(p.n[1] + base / 16), "r"(i));
      }}
      commit_products();
      {before_the_wait}
      await_products<0>();
      pin(d);
      #pragma unroll
      for (int i = 0; i < {len(sums)}; ++i) {{
        const int row = t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8;
        y[row * {columns} + i / 4 * 8 + t % 4 * 2 + i % 2] = __float_as_uint(d[i]);
      }}
    """


def twice_the_product(code, a, b, span=128, transposes=(False, False), device="cpu"):
    operands = map(operand_in_shared_memory, (a, b), (span, span), transposes, (0, 2**14))
    images, descriptors = zip(*operands, strict=True)
    y = torch.zeros(64, len(b), device=device)
    return run_snippet(code, torch.cat(images).to(device), y, 128, numbers=descriptors)


@needs_hopper
@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("columns, transposes", [(8, (0, 0)), (24, (1, 0)), (128, (0, 1))])
def test_a_warpgroups_product_in_each_layout(gpu_like, span, columns, transposes):
    a, b = noise(64, 16, dtype=HALF), noise(columns, 16, dtype=HALF)
    code = product_code(columns, flags="1, -1, {}, {}".format(*transposes))
    y = twice_the_product(code, a, b, span, transposes, gpu_like.device)
    assert_close(y, -2 * a.double() @ b.double().T)


@needs_hopper
def test_a_product_in_tf32(gpu_like):
    a, b = noise(64, 8, dtype=HALF).float(), noise(16, 8, dtype=HALF).float()
    y = twice_the_product(
        product_code(16, "k8.f32.tf32.tf32", "1, 1"), a, b, device=gpu_like.device
    )
    assert_close(y, 2 * a.double() @ b.double().T)


@pytest.mark.parametrize(
    "early, spoiled",
    [
        ("__syncthreads(); shared[4096] = 0;", 64),
        ("await_products<1>(); pin(d); d[0] += 1; pin(d);", 128),
    ],
    ids=["an operand is overwritten", "a sum is read"],
)
def test_a_product_is_not_over_until_it_is_awaited(early, spoiled):
    a, b = noise(64, 16, dtype=HALF), noise(8, 16, dtype=HALF)
    with emulating():
        y = twice_the_product(product_code(8, before_the_wait=early), a, b)
    assert y.isnan().sum() == spoiled


def map_of(x, box, steps=None, **others):
    strides = [stride * x.itemsize for stride in x.stride()[-2::-1]]
    return tensor_maps.encode(
        *(x.data_ptr(), x.dim(), x.shape[::-1], strides, box, steps or (1,) * x.dim()),
        element_bytes=x.itemsize,
        **others,
    )


def tensor_copy(rank, loads, mode="tile", extra=""):
    """At the coordinates in the snippet's numbers."""
    tensor = "[%1, {" + ", ".join(f"%{3 + d}" for d in range(rank)) + "}]"
    rest = (
        f"shared::cluster.global.{mode}.mbarrier::complete_tx::bytes [%0], {tensor}, [%2]{extra}"
        if loads
        else f"global.shared::cta.{mode}.bulk_group {tensor}, [%0]; cp.async.bulk.commit_group"
    )
    coordinates = ", ".join(f'"r"(int(p.n[{d}]))' for d in range(rank))
    return f"""
      asm volatile("cp.async.bulk.tensor.{rank}d.{rest};"
                   :: "r"(base), "l"(&p.encoded), "r"(done.address), {coordinates} : "memory");
    """


def loaded(x, encoded, corner, like, blocks=1, **form):
    code = f"""
      done.init(1), done.arrive_expecting(p.n[5]);
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");
      if (blockIdx.x == 0) {tensor_copy(x.dim(), True, **form)}
      done.wait(0);
      for (int i = 0; i < p.n[5] / 4; ++i) y[blockIdx.x * p.n[5] / 4 + i] = shared[i];
    """
    numbers = *corner, *[0] * (5 - len(corner)), like.nbytes
    y = like.new_empty(blocks, like.numel())
    return run_snippet(code, x, y, 1, encoded=encoded, numbers=numbers, blocks=blocks)


@pytest.mark.parametrize("span", [0, 32, 64, 128])
@pytest.mark.parametrize("rank, dtype", [(2, FLOAT), (3, HALF), (5, BFLOAT)])
def test_a_box_that_juts_out_of_its_tensor(rank, dtype, span):
    width = (span or 48) // dtype.itemsize
    x = noise(*(3, 4, 5, 6)[5 - rank :], 80, dtype=dtype)[..., : width + 3]
    box, steps = (width, 15, 3, 2, 4)[:rank], (1, 2, 1, 1, 3)[:rank]
    corner = (8, -3, 3, -1, 0)[:rank]
    cuts = (slice(4 + at, 4 + at + n, step) for at, n, step in zip(corner, box, steps, strict=True))
    expected = F.pad(x, (4, 12) * rank)[tuple(cuts)[::-1]]
    with emulating():
        y = loaded(x, map_of(x, box, steps, swizzle=span), corner, expected)
    assert torch.equal(y[0], swizzled(expected, span))


def test_a_box_goes_to_each_block_that_is_named():
    x = noise(8, 64, dtype=HALF)
    with emulating():
        y = loaded(x, map_of(x, (64, 8)), (0, 0), x, 2, mode="multicast::cluster", extra=", 3")
    assert torch.equal(y, swizzled(x, 128).expand(2, -1))


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_im2col_goes_through_the_windows_of_several_images(rank):
    """The windows have a side of 3, a stride of 2 and a padding of 1, and it takes their ends."""
    sides = rank - 2
    x = noise(3, *(3, 4, 7)[-sides:], 16, dtype=HALF)
    ends = F.pad(x, (0, 0, *(1, 1) * sides, 0, 9))[(slice(None), *[slice(2, None, 2)] * sides)]
    expected = ends.reshape(-1, 16)[1:41]
    corners = {"lower": (-1,) * sides, "upper": (-1,) * sides, "window_pixels": 40}
    with emulating():
        encoded = map_of(x, (16,), (1, *[2] * sides, 1), swizzle=32, **corners)
        start, tap = (0, 1, *[-1] * (sides - 1), 0), ", {" + ", ".join("2" * sides) + "}"
        y = loaded(x, encoded, start, expected, mode="im2col", extra=tap)
    assert torch.equal(y[0], swizzled(expected, 32))


@pytest.mark.parametrize("is_hasty", [False, True])
def test_a_store_stops_at_the_edge_and_reads_until_it_is_awaited(is_hasty):
    tile, y = noise(2, 4, 32, dtype=HALF), torch.zeros(3, 5, 40, dtype=HALF)
    code = f"""
      for (int i = 0; i < 128; ++i) shared[i] = x[i];
      {tensor_copy(3, False)}
      {"shared[0] = 0;" * is_hasty}
      await_stores<0>();
    """
    with emulating():
        encoded = map_of(y[..., :37], (32, 4, 2), swizzle=64)
        run_snippet(code, swizzled(tile, 64), y, 1, encoded=encoded, numbers=(8, 2, 1))
    expected = torch.zeros_like(y)
    expected[1:, 2:, 8:37] = tile[:, :3, :29]
    if is_hasty:
        expected[1, 2, 8:16] = math.nan
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
