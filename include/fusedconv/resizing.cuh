// Pools, upsamplings, pixel shuffle and padding of a channels-last map, between a prologue and an
// epilogue.
//
// A thread owns eight channels of a tile of output pixels, whose size its method sets. Neighbouring
// threads have neighbouring channels, and then columns. Overlapping windows meet in the caches, so
// device memory sees the input, the operands and the results once.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"
#include "fusedconv/max_pool.cuh"

namespace fusedconv::resizing {

using fused::kLanes;
using fused::Values;

constexpr int kThreads = 256;

struct Axis {
  int size, out;
  int lead;  // The first tile begins this far before the first output.
  int window, stride, padding;
  int counted_padding;  // What an average counts of it.
  float scale, centre;  // Output i lies at (i + centre) * scale in the input.
};

struct Geometry {
  const void* x;
  int pitch, channels, out_channels, threads;
  Axis rows, columns;
  float number;  // The padding's value, or an average's factor if that is fixed.
  Divisor packs, tiles_across, tiles_down;
};

template <class Prologue, class Epilogue>
struct Parameters {
  Geometry fixed;
  Prologue prologue;
  Epilogue epilogue;
};

__device__ __forceinline__ int clamped(int index, int size) { return min(max(index, 0), size - 1); }

__device__ __forceinline__ bool is_within(int index, int size) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(size);
}

// Eight channels of one image, after the prologue.
template <class T, class Prologue>
struct Source {
  using Stored = T;
  const Geometry& g;
  const Prologue& prologue;
  int image, first;

  // A place outside the image reads the nearest pixel, so that no load hides behind a branch.
  // Without a prologue the values keep their type.
  __device__ __forceinline__ auto operator()(int row, int column) const {
    const int pixel = (image * g.rows.size + clamped(row, g.rows.size)) * g.columns.size +
                      clamped(column, g.columns.size);
    const auto pack =
        load_pack<kLanes>(static_cast<const T*>(g.x) + first + int64_t{pixel} * g.pitch);
    if constexpr (is_same_v<Prologue, fused::Nothing>) {
      return pack;
    } else {
      const fused::Channels channels{first, g.channels};
      return prologue.transform(convert<float>(pack), prologue.load_constants(channels),
                                prologue.load_at({image, pixel}, channels));
    }
  }

  __device__ __forceinline__ Values or_else(int row, int column, float outside) const {
    Values values = convert<float>((*this)(row, column));
    const bool is_inside = is_within(row, g.rows.size) && is_within(column, g.columns.size);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) values[k] = is_inside ? values[k] : outside;
    return values;
  }
};

struct Maximum {
  // The pixel that is nearest to a tap in the padding is in the window anyway.
  template <class Source>
  static __device__ __forceinline__ auto tap(const Source& source, int row, int column) {
    return source(row, column);
  }

  template <class P>
  static __device__ __forceinline__ void merge(P& best, const P& other) {
    keep_larger(best, other);
  }

  template <class P>
  static __device__ __forceinline__ Values finish(const P& best, const Geometry&, int, int) {
    return convert<float>(best);
  }
};

struct Average {
  template <class Source>
  static __device__ __forceinline__ Values tap(const Source& source, int row, int column) {
    return source.or_else(row, column, 0);
  }

  static __device__ __forceinline__ void merge(Values& sum, const Values& other) { sum += other; }

  static __device__ __forceinline__ Values finish(Values sum, const Geometry& g, int top,
                                                  int left) {
    const auto counted = [](const Axis& axis, int start) -> float {
      return min(start + axis.window, axis.size + axis.counted_padding) -
             max(start, -axis.counted_padding);
    };
    const float factor =
        g.number != 0 ? g.number : __fdividef(1, counted(g.rows, top) * counted(g.columns, left));
#pragma unroll
    for (int k = 0; k < kLanes; ++k) sum[k] *= factor;
    return sum;
  }
};

// Windows that lie above one another share the reduction of each row that they have in common.
template <class Reduction, int Height, int Width, int RowStride, int Rows>
struct SmallPool {
  static constexpr int kRows = Rows, kColumns = 1;

  template <class Source>
  static __device__ __forceinline__ void fill(const Source& source, int row, int column,
                                              Values* tile) {
    const Geometry& g = source.g;
    const int top = row * RowStride - g.rows.padding;
    const int left = column * g.columns.stride - g.columns.padding;
    decltype(Reduction::tap(source, 0, 0)) totals[Rows];
#pragma unroll
    for (int i = 0; i < (Rows - 1) * RowStride + Height; ++i) {
      auto line = Reduction::tap(source, top + i, left);
#pragma unroll
      for (int j = 1; j < Width; ++j)
        Reduction::merge(line, Reduction::tap(source, top + i, left + j));
#pragma unroll
      for (int k = 0; k < Rows; ++k) {
        if (i == k * RowStride) totals[k] = line;
        if (i > k * RowStride && i < k * RowStride + Height) Reduction::merge(totals[k], line);
      }
    }
#pragma unroll
    for (int k = 0; k < Rows; ++k)
      tile[k] = Reduction::finish(totals[k], g, top + k * RowStride, left);
  }
};

template <class Reduction>
struct AnyPool {
  static constexpr int kRows = 1, kColumns = 1;

  template <class Source>
  static __device__ __forceinline__ void fill(const Source& source, int row, int column,
                                              Values* tile) {
    const Geometry& g = source.g;
    const int top = row * g.rows.stride - g.rows.padding;
    const int left = column * g.columns.stride - g.columns.padding;
    const int end_row = min(top + g.rows.window, g.rows.size);
    const int end_column = min(left + g.columns.window, g.columns.size);
    const int first_row = max(top, 0), first_column = max(left, 0);
    const int taps = (end_row - first_row) * (end_column - first_column);
    int i = first_row, j = first_column;
    auto total = Reduction::tap(source, i, j);
#pragma unroll 4
    for (int k = 1; k < taps; ++k) {
      const bool wraps = j + 1 == end_column;
      i += wraps;
      j = wraps ? first_column : j + 1;
      Reduction::merge(total, Reduction::tap(source, i, j));
    }
    tile[0] = Reduction::finish(total, g, top, left);
  }
};

// With IsPaired, each 2 x 2 outputs have the same source.
template <bool IsPaired>
struct Nearest {
  static constexpr int kRows = IsPaired ? 2 : 4, kColumns = IsPaired ? 2 : 1;

  template <class Source>
  static __device__ __forceinline__ void fill(const Source& source, int row, int column,
                                              Values* tile) {
    const auto nearest = [](const Axis& axis, int i) -> int {
      return (i + axis.centre) * axis.scale;
    };
    const int from = nearest(source.g.columns, column);
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i)
      tile[i] = convert<float>(source(nearest(source.g.rows, IsPaired ? row : row + i), from));
  }
};

// With IsPaired, each 2 x 2 outputs lie among the same four inputs.
template <bool IsPaired>
struct Bilinear {
  static constexpr int kRows = IsPaired ? 2 : 1, kColumns = kRows;

  struct Between {
    int before;
    float weights[kRows];  // Of the input after that one.

    __device__ __forceinline__ Between(const Axis& axis, int first) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float place = clamped(first + i, axis.out) + axis.centre;
        weights[i] = fmaxf(place * axis.scale - axis.centre, 0);
      }
      // With aligned corners, the first of a pair may be within a rounding of an input.
      before = min(static_cast<int>(weights[kRows - 1]), axis.size - 1);
#pragma unroll
      for (int i = 0; i < kRows; ++i) weights[i] = fminf(weights[i] - before, 1);
    }
  };

  static __device__ __forceinline__ Values mix(Values a, const Values& b, float weight) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) a[k] = (1 - weight) * a[k] + weight * b[k];
    return a;
  }

  template <class Source>
  static __device__ __forceinline__ void fill(const Source& source, int row, int column,
                                              Values* tile) {
    const Between rows(source.g.rows, row), columns(source.g.columns, column);
    Values corners[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      corners[i] = convert<float>(source(rows.before + i / 2, columns.before + i % 2));
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const Values upper = mix(corners[0], corners[1], columns.weights[j]);
      const Values lower = mix(corners[2], corners[3], columns.weights[j]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) tile[i * kColumns + j] = mix(upper, lower, rows.weights[i]);
    }
  }
};

// A tile comes from 8 x Factor x Factor neighbouring channels of one pixel.
template <int Factor>
struct Shuffle {
  static constexpr int kRows = Factor, kColumns = Factor;

  template <class Source>
  static __device__ __forceinline__ void fill(Source source, int row, int column, Values* tile) {
    constexpr int kPixels = Factor * Factor;
    const int first = source.first * kPixels;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      source.first = min(first + i * kLanes, source.g.channels - kLanes);
      const Values values = convert<float>(source(row / Factor, column / Factor));
#pragma unroll
      for (int k = 0; k < kLanes; ++k)
        tile[(i * kLanes + k) % kPixels][(i * kLanes + k) / kPixels] = values[k];
    }
  }
};

struct Padding {
  static constexpr int kRows = 4, kColumns = 1;

  template <class Source>
  static __device__ __forceinline__ void fill(const Source& source, int row, int column,
                                              Values* tile) {
    const Geometry& g = source.g;
    const float value = static_cast<typename Source::Stored>(g.number);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      tile[i] = source.or_else(row + i - g.rows.padding, column - g.columns.padding, value);
  }
};

template <class T, class Method, class Prologue, class Epilogue>
__global__ void __launch_bounds__(kThreads) resize_kernel(const Parameters<Prologue, Epilogue> p) {
  constexpr int kColumns = Method::kColumns, kPixels = Method::kRows * kColumns;
  constexpr bool kLoadsEarly = kPixels <= 4;  // A larger tile leaves no registers for that.
  const Geometry& g = p.fixed;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  int pack, across, down;
  const int image = g.tiles_down.divide_small(
      g.tiles_across.divide_small(g.packs.divide_small(index, pack), across), down);
  const int row = down * Method::kRows - g.rows.lead, column = across * kColumns - g.columns.lead;
  const fused::Channels channels{pack * kLanes, g.out_channels};
  const auto place = [&](int i) {
    const int line = image * g.rows.out + clamped(row + i / kColumns, g.rows.out);
    return fused::Place{image,
                        line * g.columns.out + clamped(column + i % kColumns, g.columns.out)};
  };
  await_earlier_kernels();
  if (index >= g.threads) return;

  const auto constants = p.epilogue.load_constants(channels);
  typename Epilogue::Loaded others[kPixels];
  if constexpr (kLoadsEarly) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) others[i] = p.epilogue.load_at(place(i), channels);
  }
  Values tile[kPixels];
  Method::fill(Source<T, Prologue>{g, p.prologue, image, channels.first}, row, column, tile);
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    if constexpr (!kLoadsEarly) others[i] = p.epilogue.load_at(place(i), channels);
    if (is_within(row + i / kColumns, g.rows.out) &&
        is_within(column + i % kColumns, g.columns.out))
      p.epilogue.finish(tile[i], constants, others[i], place(i), channels);
  }
}

}  // namespace fusedconv::resizing
