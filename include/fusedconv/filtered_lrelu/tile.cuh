// The sizes of a filtered_lrelu tile, and its way between global and shared memory.
#pragma once

#include "fusedconv/filtered_lrelu/problem.cuh"

namespace fusedconv::filtered {

constexpr int kTileColumns = 128;  // Of the upsampled image.

constexpr int most(int a, int b) { return a > b ? a : b; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// kernels/filtered_tiles.py has the same sums, to choose a tile and reserve its memory.
template <class Value, Slopes Mode, class UpShape, class DownShape, int Planes, int OutRows,
          int OutColumns>
struct Tiling {
  using T = Value;
  using Up = UpShape;
  using Down = DownShape;
  static constexpr Slopes kMode = Mode;
  static constexpr int kUp = Up::kFactor, kDown = Down::kFactor;
  static constexpr int kPlanes = Planes, kOutRows = OutRows, kOutColumns = OutColumns;

  // Blocks of 16 upsampled rows: the tile's own, and those that it shares with the next.
  static constexpr int kOwnBlocks = OutRows * kDown / kBlockRows;
  static constexpr int kHaloBlocks = ceil_div(Down::kRows - 1, kBlockRows);
  static constexpr int kBlocks = kOwnBlocks + kHaloBlocks;

  // 16 upsampled values read a window of the input, which begins at a multiple of 8. With up 4,
  // every other one therefore begins 4 values early.
  static constexpr int kWindowKinds = kUp == 4 ? 2 : 1, kEarly = kUp == 4 ? 4 : 0;
  static constexpr int window_start(int block) { return block * 16 / kUp / 8 * 8; }
  static constexpr int kUpRows = round_up(Up::kRows, kUp), kUpColumns = round_up(Up::kColumns, kUp);
  static constexpr int kWindowRows = round_up(kEarly + (kUpRows + 14) / kUp + 1, 16);
  static constexpr int kWindowColumns = round_up(kEarly + (kUpColumns + 14) / kUp + 2, 16);
  static constexpr int kInRows = window_start(kBlocks - 1) + kWindowRows;
  static constexpr int kInColumns = window_start(kTileColumns / 16 - 1) + kWindowColumns;

  // Eight outputs read this many upsampled columns.
  static constexpr int kDownWindow = round_up(7 * kDown + Down::kColumns, 16);
  static_assert(OutRows % kBlockRows == 0 && OutColumns % 8 == 0);
  static_assert((OutColumns - 8) * kDown + kDownWindow <= kTileColumns);

  // What lies between the two halves of the work. A separable filter has run down its columns.
  static constexpr int kMiddleRows = Down::kSeparable ? OutRows : kBlocks * kBlockRows;

  // Odd multiples of 8, so that eight rows of 16-bit values lie in different banks.
  static constexpr int kInPitch = kInColumns | 8, kOutPitch = OutColumns | 8;
  // A plane's outputs take the place of its inputs. The last 8 move each plane to other banks.
  static constexpr int kPlaneSize = round_up(most(kInRows * kInPitch, OutRows* kOutPitch), 64) + 8;
};

struct Tile {
  int in_top, in_left, upsampled_top, upsampled_left, out_top, out_left;
  int rows, columns;                // Of outputs, up to the image's end. `out_top` may be negative.
  int slope_blocks, slope_columns;  // Those that this tile writes, and no other.
};

template <class S>
__device__ __forceinline__ Tile tile_at(const Params& p, int down, int across) {
  const int top = down * S::kOutRows, left = across * S::kOutColumns;
  Tile tile;
  tile.in_top = p.top.input + top * S::kDown / S::kUp;
  tile.in_left = p.left.input + left * S::kDown / S::kUp;
  tile.upsampled_top = p.top.upsampled + top * S::kDown;
  tile.upsampled_left = p.left.upsampled + left * S::kDown;
  tile.out_top = p.top.output + top;
  tile.out_left = p.left.output + left;
  tile.rows = min(p.down.rows.out - tile.out_top, S::kOutRows);
  tile.columns = min(p.down.columns.out - tile.out_left, S::kOutColumns);
  const int rows_left = p.up.rows.out - tile.upsampled_top;
  tile.slope_blocks =
      down + 1 < p.tiles_down.value ? S::kOwnBlocks : (rows_left + kBlockRows - 1) / kBlockRows;
  tile.slope_columns = across + 1 < p.tiles_across.value ? S::kOutColumns * S::kDown
                                                         : p.up.columns.out - tile.upsampled_left;
  return tile;
}

// `quarter` is which four rows of each block, and `column` counts from the tile's first.
template <class S>
__device__ __forceinline__ void mend_slopes(const Plane<typename S::T>& plane, const Tile& tile,
                                            int quarter, int column) {
  if (column >= tile.slope_columns) return;
#pragma unroll 1
  for (int block = 0; block < tile.slope_blocks; ++block) {
    const int top = tile.upsampled_top + block * kBlockRows + 4 * quarter;
    write_exact_slopes<typename S::T, typename S::Up>(plane, top, tile.upsampled_left + column);
  }
}

// Shares out a rectangle of each plane. A strand is two columns, in every kStep-th row.
template <int Threads, int Planes, int Columns>
struct Strands {
  static constexpr int kAbreast = Planes * Columns / 2;
  static constexpr int kStep = Planes == 1 ? Threads / kAbreast : 4;

  // Calls body(plane, first row, first column).
  template <class Body>
  static __device__ __forceinline__ void for_each(int planes, Body&& body) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kAbreast * kStep; i += Threads) {
      const int plane = i % Planes;
      if (plane < planes) body(plane, i / kAbreast, i % kAbreast / Planes * 2);
    }
  }
};

// Fills the whole of each plane's input, with the bias added and zeros outside the image.
template <class S, int Threads, bool InPairs, class Stored>
__device__ __forceinline__ void load_planes(const Plane<typename S::T>& first, int planes,
                                            const Tile& tile, Stored* shared) {
  using T = typename S::T;
  using Share = Strands<Threads, S::kPlanes, S::kInColumns>;
  constexpr int kCount = ceil_div(S::kInRows, Share::kStep);
  constexpr int kInFlight = ceil_div(kCount, ceil_div(kCount, 16));
  const Params& p = first.p;
  Share::for_each(planes, [&](int index, int first_row, int column) {
    const Plane<T> plane{p, first.image, first.channel + index};
    const float bias = plane.bias();
    const int w = tile.in_left + column;
    const unsigned width = p.up.columns.size, height = p.up.rows.size;
    const bool has_first = unsigned(w) < width, has_second = unsigned(w + 1) < width;
    const T* x = plane.x() + (tile.in_top + first_row) * p.x_strides.h + w * p.x_strides.w;
#pragma unroll 1
    for (int top = first_row; top < S::kInRows; top += kInFlight * Share::kStep) {
      Words<T, 2> words[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, x += Share::kStep * p.x_strides.h) {
        const bool has_row = unsigned(tile.in_top + top + i * Share::kStep) < height;
        if constexpr (InPairs) {
          if (has_row && has_first) words[i] = load_words<2>(x, AllLanes{});
        } else {
          words[i] = bit_cast<Words<T, 2>>(Pack<T, 2>{
              has_row && has_first ? x[0] : T{}, has_row && has_second ? x[p.x_strides.w] : T{}});
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = top + i * Share::kStep;
        Pack<float, 2> values = unpack<float, T, 2>(words[i]);
        if (unsigned(tile.in_top + row) < height) {
          values[0] += has_first ? bias : 0;
          values[1] += has_second ? bias : 0;
        }
        Stored* const place = shared + index * S::kPlaneSize + row * S::kInPitch + column;
        if (row < S::kInRows) store_pack(place, convert<Stored>(values));
      }
    }
  });
}

template <class S, int Threads, bool InPairs, class Stored>
__device__ __forceinline__ void store_planes(const Plane<typename S::T>& first, int planes,
                                             const Tile& tile, const Stored* shared) {
  using T = typename S::T;
  using Share = Strands<Threads, S::kPlanes, S::kOutColumns>;
  const Params& p = first.p;
  Share::for_each(planes, [&](int index, int first_row, int column) {
    if (column >= tile.columns) return;
    const Plane<T> plane{p, first.image, first.channel + index};
    const bool has_second = InPairs || column + 1 < tile.columns;
    const int top = first_row + max(-tile.out_top, 0);
    const Stored* const results = shared + index * S::kPlaneSize + column;
    T* const y =
        plane.y() + tile.out_top * p.y_strides.h + (tile.out_left + column) * p.y_strides.w;
    T* place = y + top * p.y_strides.h;
    Probe probe;
#pragma unroll 4
    for (int row = top; row < tile.rows; row += Share::kStep) {
      const Pack<Stored, 2> values = load_pack<2>(results + row * S::kOutPitch);
      const Pack<T, 2> rounded = convert<T>(values);
      if constexpr (InPairs) {
        store_pack(place, rounded);
      } else {
        place[0] = rounded[0];
        if (has_second) place[p.y_strides.w] = rounded[1];
      }
      place += Share::kStep * p.y_strides.h;
      probe.show(values[0]);
      if (has_second) probe.show(values[1]);
    }
    if (!probe.is_spoiled()) return;
#pragma unroll 1
    for (int row = top; row < tile.rows; row += Share::kStep) {
#pragma unroll 1
      for (int i = 0; i <= has_second; ++i) {
        if (isfinite(static_cast<float>(results[row * S::kOutPitch + i]))) continue;
        y[row * p.y_strides.h + i * p.y_strides.w] =
            exact_output<T, typename S::Up, typename S::Down, S::kMode>(plane, tile.out_top + row,
                                                                        tile.out_left + column + i);
      }
    }
  });
}

}  // namespace fusedconv::filtered
