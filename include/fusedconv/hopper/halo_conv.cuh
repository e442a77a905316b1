// A 3x3 convolution from 64 channels, where a plain matrix product is bound by shared memory.
//
// The product is turned round: a warpgroup keeps 64 whole filters in its registers, and multiplies
// them by 128 pixels. A tile is loaded once with its border, and its rows lie end to end, so each
// tap is the same run of pixels from a later start. The two columns that wrap round are dropped.
// Device memory sees every tensor once; the borders come from L2.

#pragma once

#include "fusedconv/hopper/copies.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::hopper {

constexpr int kPixels = 128, kTaps = 9, kWidestPitch = 32;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kStages = 3, kStageBytes = (kPixels + 2 * kWidestPitch + 8) * kRowBytes;
constexpr int kResultsAt = kStages * kStageBytes, kResultBytes = kPixels * kRowBytes;
constexpr int kBarriersAt = kResultsAt + 2 * kResultBytes;
constexpr int kSharedBytes = kBarriersAt + (kStages + 1) * 8 + kSwizzleSpan;

struct Params {
  Tiles x, y, other;  // The other is the residual or the gate.
  Operands operands;
  int tiles, height, pad_top, pad_left;
  Divisor pitch, across, down;
  bool relu;

  __device__ int width() const { return static_cast<int>(pitch.value) - 2; }

  __device__ int3 corner(int tile) const {
    int column, row;
    const int rows = across.divide_small(tile, column);
    const int image = down.divide_small(rows, row);
    return {column * width(), row * height, image};
  }

  // Where one of the 128 pixels lies in the dense result. Dropped ones get places past its end.
  __device__ int place(int pixel) const {
    int column;
    const int row = pitch.divide_small(pixel, column), past = column - width();
    return row >= height ? pixel : past < 0 ? pixel - 2 * row : width() * height + 2 * row + past;
  }
};

template <class T>
__global__ void __launch_bounds__(kWarpgroup, kBlocksPerMultiprocessor)
    halo_conv_kernel(const __grid_constant__ Params p) {
  const uint32_t base = shared_base();
  const Barrier full{base + kBarriersAt}, other_full = full[kStages];
  const int pitch = p.width() + 2, filter = blockIdx.y * kDepth;
  const int count = (p.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const bool has_other = p.operands.residual || p.operands.mask;
  const int warp = warp_index();
  const auto is_leader = [&] { return warp == 0 && is_elected(); };
  const auto corner = [&](int turn) { return p.corner(blockIdx.x + turn * gridDim.x); };
  const auto load = [&](int turn) {
    if (turn >= count) return;
    const int3 at = corner(turn);
    full[turn % kStages].arrive_expecting(pitch * (p.height + 2) * kRowBytes);
    p.x.load(base + turn % kStages * kStageBytes, full[turn % kStages], 0,
             int3{at.x - p.pad_left, at.y - p.pad_top, at.z});
  };

  if (threadIdx.x <= kStages) full[threadIdx.x].init(1);
  if (is_leader()) p.x.prefetch_map();
  __syncthreads();
  await_earlier_kernels();
  if (is_leader()) {
    for (int turn = 0; turn < kStages; ++turn) load(turn);
  }

  const FilterRows<T> rows(filter, p.operands.bias);
  Fragment weights[kTaps * kStepsPerRow];
  const auto* pairs = static_cast<const uint32_t*>(p.operands.weight) +
                      rows.first * (kTaps * kDepth / 2) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 4 * kTaps * kStepsPerRow; ++i)
    weights[i / 4].pairs[i % 4] = pairs[i % 2 * 8 * (kTaps * kDepth / 2) + i / 2 * 4];
  pin(weights);
  uint32_t places[kPixels / 16];
#pragma unroll
  for (int j = 0; j < kPixels / 16; ++j)
    places[j] = swizzled(0, p.place(16 * j + rows.pixel()), rows.piece());

  for (int turn = 0; turn < count; ++turn) {
    const uint32_t result = base + kResultsAt + turn % 2 * kResultBytes;
    float sums[kPixels / 2];
    rows.start(sums);
    full[turn % kStages].wait(turn / kStages % 2);
    if (is_leader()) {
      await_stores<1>();
      if (has_other) {
        other_full.arrive_expecting(p.width() * p.height * kRowBytes);
        p.other.load(result, other_full, filter, corner(turn));
      }
    }
    __syncwarp();
    begin_products();
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int first = tap / 3 * pitch + tap % 3;
      const uint64_t x = describe_rows(base + turn % kStages * kStageBytes + first * kRowBytes);
#pragma unroll
      for (int k = 0; k < kStepsPerRow; ++k)
        wgmma<T, kPixels>(sums, weights[tap * kStepsPerRow + k], x + k * kNextStep);
    }
    commit_products();
    await_products<0>();
    pin(sums);
    __syncthreads();
    if (is_leader()) load(turn + kStages);
    if (has_other) other_full.wait(turn % 2);
    __syncwarp();

#pragma unroll
    for (int j = 0; j < kPixels / 16; ++j) {
      const uint32_t at = result + places[j];
      if (p.operands.residual) add_fragment<T>(sums + 8 * j, load_fragment<true>(at));
      Fragment y = round_fragment<T>(sums + 8 * j, floor_of<T>(p.relu));
      if (p.operands.mask) apply_gate<T>(y, load_fragment<true>(at));
      store_fragment<true>(at, y);
    }
    settle_shared_memory();
    __syncthreads();
    if (is_leader()) p.y.store(result, filter, corner(turn));
  }
  await_stores<0>();
}

}  // namespace fusedconv::hopper
