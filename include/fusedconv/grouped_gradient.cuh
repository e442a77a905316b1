// The weight gradient of a depthwise, grouped or narrow convolution, on tensor cores.
//
// A tile is some rows of 16 pixels of dy, laid out as in panels.cuh, and the x under them. A
// block keeps its channels, and sums over every few tiles while the next ones arrive. It has some
// whole groups, or the same part of each one's matrix. Smaller groups count as one of 8 channels.
//
// A product sums over a row's 16 pixels. It takes an octet of dy, and two octets of x or one at two
// taps. A warp holds those sums for the whole window, and loads each row once for all of them. No
// sum mixes channels, so a NaN stays in its own, and those between small groups are just dropped.
// An Inf or NaN may spoil all taps of its channel, since the zeros around an image are multiplied.
//
// Device memory sees x and dy once, and the halos come from L2. Blocks that share their channels
// each write a part in fp32, and a second kernel adds those in a fixed order.
#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/panels.cuh"
#include "fusedconv/warp_mma.cuh"

namespace fusedconv::grouped {

using depthwise::Chunk;
using depthwise::kColumns;
using depthwise::kOctet;
using depthwise::Quad;

__device__ __forceinline__ void close_tiles_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Later>
__device__ __forceinline__ void await_all_tiles_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
#endif
  __syncthreads();
}

struct Map {
  const Chunk* x;
  int pitch;  // In chunks. It is also the number of octets.
  int images;
  depthwise::Axis rows, columns;
};

struct Parameters {
  Map x, dy;
  void* result;
  float* parts;  // By block, tap, filter and member of the group.
  int tiles;
};

// How the octets of x or dy are shared. `InBlock` and `InWarp` count those of one group, and the
// last may lie past its end.
template <class W, int Rows, int Panels, int Groups, int InGroup, int InBlock, int InWarp>
struct Operand {
  using Cells = depthwise::Cells<W, Rows, Panels>;
  static constexpr int kCuts = ceil_div(InGroup, InBlock), kWarps = InBlock / InWarp;
  static constexpr int kOctets = Groups * InBlock;
  static constexpr int kPitch = kOctets | 1;  // It spreads a matrix's rows over the banks.
  static constexpr int kRowPitch = Cells::kInRow * kPitch, kChunks = Cells::kCount * kPitch;
  static_assert(InBlock % InWarp == 0);

  const Map& map;
  int first_group, cut;
  int first_in_warp;  // Among the block's.

  // Which of the tensor's octets one of the block's is. Negative if none.
  __device__ __forceinline__ int octet(int in_block) const {
    const int member = cut * InBlock + in_block % InBlock;
    const int found = (first_group + in_block / InBlock) * InGroup + member;
    return member < InGroup && found < map.pitch ? found : -1;
  }

  template <int Threads>
  __device__ __forceinline__ void fetch(Chunk* cells, int tile, unsigned thread) const {
    constexpr int kSlots = Threads / kOctets / Panels;
    const int own = thread % kOctets, slot = thread / kOctets % kSlots;
    const int panel = thread / kOctets / kSlots, from = octet(own);
    if (panel >= Panels || slot >= Cells::kInPanel || from < 0) return;
    // Counting from the slot's first cell leaves constants, which need no registers.
    const int first = panel * Cells::kInPanel + Cells::of(slot);
    Chunk* to = cells + first * kPitch + own;
    const auto at = depthwise::locate_panel(map, tile * Panels + panel);
    Cells::template for_each<kSlots>(
        map, at, panel, slot, [&](int cell, const Chunk* pixel, bool is_inside) {
          depthwise::start_copy(to + (cell - first) * kPitch, pixel + from, is_inside);
        });
  }

  __device__ __forceinline__ const Chunk* first_for(const Chunk* cells, int column) const {
    return cells + Cells::first_for(column) * kPitch + first_in_warp;
  }
};

// Inputs are octets of x, and outputs are octets of dy.
template <class T, class W, int OutputsInGroup, int Groups, int Inputs, int Outputs,
          int WarpsInputs, int WarpsOutputs, int Rows, int Panels>
struct Tile {
  static constexpr int kInGroup = ceil_div(W::kGroupSize, kOctet);
  using Pixel = depthwise::Window<1, 1, 1, 1, W::kGroupSize>;
  using X = Operand<W, Rows, Panels, Groups, kInGroup, Inputs, WarpsInputs>;
  using Dy = Operand<Pixel, Rows, Panels, Groups, OutputsInGroup, Outputs, WarpsOutputs>;
  static constexpr int kThreads = Groups * X::kWarps * Dy::kWarps * kWarpSize;
  static constexpr int kChunks = X::kChunks + Dy::kChunks;
  // Each tap and input is half of a left operand. An odd one in a row shares with the one below it.
  static constexpr int kHalves = W::kWidth * WarpsInputs, kPairs = kHalves / 2;
  static constexpr int kLefts = W::kHeight * kPairs + kHalves % 2 * ceil_div(W::kHeight, 2);
  static_assert(WarpsInputs <= 2 && warp_mma::kTakes<T>);

  const Parameters& p;
  int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  int first_group = blockIdx.x / (X::kCuts * Dy::kCuts) * Groups;
  int group = warp / (X::kWarps * Dy::kWarps);
  X x = {p.x, first_group, int(blockIdx.x / Dy::kCuts % X::kCuts),
         (warp / Dy::kWarps * WarpsInputs)};
  Dy dy = {p.dy, first_group, int(blockIdx.x % Dy::kCuts),
           (group * Outputs + warp % Dy::kWarps * WarpsOutputs)};
  warp_mma::Sums sums[kLefts][WarpsOutputs] = {};

  __device__ __forceinline__ bool has_sums() const {
    return x.octet(x.first_in_warp) >= 0 && dy.octet(dy.first_in_warp) >= 0;
  }

  // If there are more threads than columns, those at the other end take dy.
  __device__ __forceinline__ void fetch(Chunk* stage, int tile) const {
    x.template fetch<kThreads>(stage, tile, threadIdx.x);
    dy.template fetch<kThreads>(stage + X::kChunks, tile, kThreads - 1 - threadIdx.x);
  }

  static __device__ __forceinline__ int offset_of(int half) {
    return X::Cells::of(half / WarpsInputs) * X::kPitch + half % WarpsInputs;
  }

  // Its position among the halves of all left operands.
  static constexpr int place_of(int down, int half) {
    return half < 2 * kPairs ? 2 * kPairs * down + half : 2 * kPairs * W::kHeight + down;
  }

  // That half of a row of x, and the next. Below the last row it gives one that no sum needs.
  __device__ __forceinline__ warp_mma::Matrices<4> load_left(const Chunk* stage, int row,
                                                             int half) const {
    const int to_row_below = row + 1 < X::Cells::kRows ? X::kRowPitch : 0;
    const int to_next = half + 1 < kHalves ? offset_of(half + 1) - offset_of(half) : to_row_below;
    const Chunk* cells =
        x.first_for(stage, lane % 8 + lane / kColumns * 8) + lane / 8 % 2 * to_next;
    return warp_mma::load_transposed<4>(cells + row * X::kRowPitch + offset_of(half));
  }

  __device__ __forceinline__ void multiply(const Chunk* stage) {
    const Chunk* gradients = dy.first_for(stage + X::kChunks, lane % kColumns);
    warp_mma::Matrices<2> rights[Rows][WarpsOutputs];
#pragma unroll
    for (int row = 0; row < X::Cells::kRows; ++row) {
      if (const int out = row / W::kStrideDown; row % W::kStrideDown == 0 && out < Rows) {
#pragma unroll
        for (int k = 0; k < WarpsOutputs; ++k)
          rights[out][k] = warp_mma::load_transposed<2>(gradients + out * Dy::kRowPitch + k);
      }
#pragma unroll
      for (int half = 0; half < kHalves; half += 2) {
        if (half + 1 == kHalves && W::kStrideDown % 2 == 0 && row % 2) continue;
        const auto left = load_left(stage, row, half);
#pragma unroll
        for (int i = 0; i < Rows * WarpsOutputs; ++i) {
          const int out = i / WarpsOutputs, k = i % WarpsOutputs;
          const int down = row - out * W::kStrideDown, place = place_of(down, half);
          if (0 <= down && down < W::kHeight && place % 2 == 0)
            warp_mma::add_product<T>(sums[place / 2][k], left, rights[out][k][0],
                                     rights[out][k][1]);
        }
      }
    }
  }

  // Without `next` it takes the first of this thread's two filters.
  template <class F>
  __device__ __forceinline__ void store_window(F* to, int tap_pitch, int input, int output,
                                               bool next) const {
#pragma unroll
    for (int tap = 0; tap < W::kHeight * W::kWidth; ++tap) {
      const int place = place_of(tap / W::kWidth, tap % W::kWidth * WarpsInputs + input);
      const warp_mma::Sums& four = sums[place / 2][output];
      const float first = four[place % 2 * 2], second = four[place % 2 * 2 + 1];
      to[tap * tap_pitch] = F(next ? second : first);
    }
  }

  template <class F>
  __device__ __forceinline__ void store(F* to, int filter_pitch, int tap_pitch) const {
    constexpr int kSize = W::kGroupSize;
#pragma unroll
    for (int i = 0; i < WarpsInputs * WarpsOutputs; ++i) {
      const int input = i / WarpsOutputs, output = i % WarpsOutputs;
      const int channels = x.octet(x.first_in_warp + input);
      const int filters = dy.octet(dy.first_in_warp + output);
      if (channels < 0 || filters < 0) continue;
      const unsigned channel = channels * kOctet + lane / 4;
#pragma unroll
      for (int j = 0; j < (kSize == 1 ? 1 : 2); ++j) {
        const bool next = kSize == 1 ? channel % 2 : j;
        const unsigned filter = filters * kOctet + lane % 4 * 2 + next;
        if (kSize < kOctet && filter / kSize != channel / kSize) continue;
        store_window(to + filter * filter_pitch + channel % kSize, tap_pitch, input, output, next);
      }
    }
  }

  __device__ __forceinline__ void finish() const {
    constexpr int kSize = W::kGroupSize, kTaps = W::kHeight * W::kWidth;
    if (gridDim.y == 1) return store(static_cast<T*>(p.result), kTaps * kSize, kSize);
    const int tap_pitch = p.dy.pitch * kOctet * kSize;
    store(p.parts + blockIdx.y * kTaps * tap_pitch, kSize, tap_pitch);
  }
};

// The grid is the blocks that share the channels, by those that share the tiles.
template <class Tile, int Stages, int Resident>
__global__ void __launch_bounds__(Tile::kThreads, Resident)
    grouped_gradient_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Chunk chunks[];
  Tile tile = {p};
  const bool has_sums = tile.has_sums();
  const int step = gridDim.y, ahead = (Stages - 1) * step;
  await_earlier_kernels();
  // The first rounds only fetch. Each later one refills the stage that the one before it read.
#pragma unroll 1
  for (int index = int(blockIdx.y) - ahead, stage = 0; index < p.tiles; index += step) {
    await_all_tiles_but<Stages - 2>();
    if (index + ahead < p.tiles) tile.fetch(chunks + stage * Tile::kChunks, index + ahead);
    close_tiles_copies();
    stage = stage + 1 == Stages ? 0 : stage + 1;
    if (index >= 0 && has_sums) tile.multiply(chunks + stage * Tile::kChunks);
  }
  tile.finish();
}

struct SumParameters {
  const Quad* parts;
  void* result;
  int count, quads;  // Of the parts, and in each.
  int taps;
  Divisor filters;
};

constexpr int kSumThreads = 256, kPartsAtOnce = 8;

// A block's columns are quads, and its rows, which are a power of two, share the parts.
template <class T, int GroupSize>
__global__ void __launch_bounds__(kSumThreads, 4)
    sum_parts_kernel(const __grid_constant__ SumParameters p) {
  __shared__ Quad shares[kSumThreads];
  const int quad = blockIdx.x * blockDim.x + threadIdx.x;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  Quad total = {};
#pragma unroll 1
  for (int part = threadIdx.y; part < p.count && quad < p.quads;) {
    Quad loaded[kPartsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i, part += blockDim.y) {
      if (part < p.count) loaded[i] = load_pack<4>(&p.parts[part * p.quads + quad][0]);
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) total += loaded[i];
  }
  // A row writes once, as it drops out, so one barrier a round is enough.
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (half <= threadIdx.y && threadIdx.y < 2 * half) shares[thread] = total;
    __syncthreads();
    if (threadIdx.y < half) total += shares[thread + half * blockDim.x];
  }
  if (threadIdx.y > 0 || quad >= p.quads) return;
  constexpr int kAdjacent = GroupSize < 4 ? GroupSize : 4;
  const auto rounded = bit_cast<Pack<Pack<T, kAdjacent>, 4 / kAdjacent>>(convert<T>(total));
#pragma unroll
  for (int i = 0; i < 4 / kAdjacent; ++i) {
    const unsigned at = 4 * quad + i * kAdjacent;
    int filter;
    const int tap = p.filters.divide_small(at / GroupSize, filter);
    store_pack(static_cast<T*>(p.result) + (filter * p.taps + tap) * GroupSize + at % GroupSize,
               rounded[i]);
  }
}

}  // namespace fusedconv::grouped
