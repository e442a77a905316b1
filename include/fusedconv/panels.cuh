// Where the input under a tile lies, in device memory and in shared memory, and how it is copied.
//
// A tile is some rows of 16 columns. Those are one panel of 16, or two of 8 that may lie in
// different images. A dilated image is walked as its interleaved parts, which are not dilated.
#pragma once

#include "fusedconv/fused_expression.cuh"

namespace fusedconv::depthwise {

constexpr int kOctet = fused::kLanes, kColumns = 16;
using Chunk = Pack<uint32_t, 4>;  // An octet of halves.
using Quad = Pack<float, 4>;

// Zeros, and no access to `from`, unless it is inside.
__device__ __forceinline__ void start_copy(Chunk* to, const Chunk* from, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  const uint32_t at = __cvta_generic_to_shared(to);
  asm volatile(
      "{ .reg .pred skips; setp.eq.u32 skips, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skips; }" ::"r"(at),
      "l"(__cvta_generic_to_global(from)), "r"(uint32_t{is_inside})
      : "memory");
#else
  Chunk chunk = {};
  if (is_inside) chunk = *from;
  *to = chunk;
#endif
}

__device__ __forceinline__ void await_blocks_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

struct Axis {
  int size, out, pad, dilation;
  int length;      // Of a piece, in outputs that lie a dilation apart.
  Divisor phases;  // The interleaved parts.
  Divisor pieces;  // In all of those.

  __device__ __forceinline__ int first_output(int piece) const {
    int phase;
    return phases.divide_small(piece, phase) * length * dilation + phase;
  }
};

// A panel's place, by its first output.
struct Panel {
  int index, image, row, column;
};

template <int Height, int Width, int StrideDown, int StrideAcross, int GroupSize>
struct Window {
  static constexpr int kHeight = Height, kWidth = Width, kGroupSize = GroupSize;
  static constexpr int kStrideDown = StrideDown, kStrideAcross = StrideAcross;
  static constexpr int kSpreadDown = 1, kSpreadAcross = 1, kLagDown = 0, kLagAcross = 0;
  static constexpr bool kIsTransposed = false;
};

// The input's pixels lie 1 or 2 apart. The lag is the tap at which a tile's first output meets one.
template <int Height, int Width, int SpreadDown, int SpreadAcross, int LagDown, int LagAcross,
          int GroupSize>
struct TransposedWindow : Window<Height, Width, 1, 1, GroupSize> {
  static constexpr int kSpreadDown = SpreadDown, kSpreadAcross = SpreadAcross;
  static constexpr int kLagDown = LagDown, kLagAcross = LagAcross;
  static constexpr bool kIsTransposed = true;
};

// The pixels of the input under a tile, each of which has a cell in shared memory. A `Map` has `x`,
// its `pitch` in chunks, `images`, and an Axis each for `rows` and `columns`.
template <class W, int Rows, int Panels>
struct Cells {
  static constexpr int kPanelWidth = kColumns / Panels;
  static constexpr int kRows =
      ((Rows - 1) * W::kStrideDown + W::kHeight - 1 - W::kLagDown) / W::kSpreadDown + 1;
  static constexpr int kInPanel = W::kSpreadAcross == 1
                                      ? (kPanelWidth - 1) * W::kStrideAcross + W::kWidth
                                      : kPanelWidth / 2 - W::kLagAcross + (W::kWidth + 1) / 2;
  static constexpr int kInRow = Panels * kInPanel, kCount = kRows * kInRow;
  static_assert(Rows % W::kSpreadDown == 0, "all tiles have the same lag");

  // A row's cells are sorted by their remainder of the stride, so that a tap's are adjacent.
  static __device__ __forceinline__ int of(unsigned column) {
    constexpr int kStride = W::kStrideAcross;
    const int phase = column % kStride;
    return phase * (kInPanel / kStride) + min(phase, kInPanel % kStride) + column / kStride;
  }

  // The first in the window of one of the tile's columns.
  static __device__ __forceinline__ int first_for(int column) {
    constexpr int kAhead = W::kSpreadAcross - 1 - W::kLagAcross;
    return column / kPanelWidth * kInPanel + (column % kPanelWidth + kAhead) / W::kSpreadAcross;
  }

  // Calls visit(cell, its pixel of x, whether that exists) for a slot's columns of a panel.
  template <int Slots, class Map, class Visit>
  static __device__ __forceinline__ void for_each(const Map& p, Panel at, int panel, int slot,
                                                  Visit visit) {
    const int top = at.row * W::kStrideDown / W::kSpreadDown - p.rows.pad;
    const int left = at.column * W::kStrideAcross / W::kSpreadAcross - p.columns.pad;
    const int64_t row_step = int64_t{p.rows.dilation} * p.columns.size * p.pitch;
#pragma unroll 1
    for (int i = slot; i < kInPanel; i += Slots) {
      const int column = left + i * p.columns.dilation;
      const bool has_column = at.image < p.images && unsigned(column) < p.columns.size;
      const unsigned height = has_column ? p.rows.size : 0;
      const int64_t pixel = (int64_t{at.image} * p.rows.size + top) * p.columns.size + column;
      const Chunk* from = p.x + pixel * p.pitch;
      const int cell = panel * kInPanel + of(i);
#pragma unroll
      for (int row = 0; row < kRows; ++row, from += row_step)
        visit(cell + row * kInRow, from, unsigned(top + row * p.rows.dilation) < height);
    }
  }
};

template <class Map>
__device__ __forceinline__ Panel locate_panel(const Map& p, int index) {
  int across, down;
  const int image = p.rows.pieces.divide_small(p.columns.pieces.divide_small(index, across), down);
  return {index, image, p.rows.first_output(down), p.columns.first_output(across)};
}

}  // namespace fusedconv::depthwise
