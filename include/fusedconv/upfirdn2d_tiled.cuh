// upfirdn2d for any factors and strides, and every filter whose tile fits in shared memory.
// A block takes a tile of outputs in 4 or 16 consecutive planes, and a thread one pixel of four
// planes at a time. The input tile is read once, and a separable filter's first pass stays in
// shared memory.

#pragma once

#include "fusedconv/polyphase.cuh"

namespace fusedconv {

constexpr int kThreads = 256;
constexpr int kPlanes = 4;
constexpr int kMostGroups = 4;

// `groups` is how many sets of kPlanes the block has; they lie innermost in shared memory.
struct Tile {
  int groups, out_h, out_w, in_h, in_w;
};

struct Indexing {
  Divisor groups, in_w, out_w;                 // Within a tile.
  Divisor plane_sets, across, down, channels;  // Among blocks.
};

struct TiledParams {
  UpfirdnParams problem;
  Tile tile;
  Indexing by;
};

// Sums the taps from `tap` on, every `up`-th, over samples that lie `step` apart.
template <class F>
__device__ __forceinline__ void accumulate(Pack<F, kPlanes>& sum, const Pack<F, kPlanes>* sample,
                                           int step, const F* filter, int tap, const Axis& axis) {
#pragma unroll 4
  for (; tap < axis.taps; tap += axis.up, sample += step) {
    const Pack<F, kPlanes> values = *sample;
    const F weight = filter[tap];
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) sum[i] += weight * values[i];
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    upfirdn2d_tiled_kernel(const TiledParams all) {
  const UpfirdnParams& p = all.problem;
  const Tile& tile = all.tile;
  const Indexing& by = all.by;
  using F = Acc<T>;
  using Pixel = Pack<F, kPlanes>;
  extern __shared__ uint4 shared[];
  __shared__ int64_t x_offsets[kMostGroups * kPlanes], y_offsets[kMostGroups * kPlanes];
  Pixel* const input = reinterpret_cast<Pixel*>(shared);
  Pixel* const filtered = input + tile.in_h * tile.in_w * tile.groups;
  F* const filter =
      reinterpret_cast<F*>(filtered + (p.separable ? tile.in_h * tile.out_w * tile.groups : 0));

  // Blocks that share a channels-last pixel's sectors run side by side.
  int64_t set, across, down;
  const int64_t sets_before =
      by.down.divide(by.across.divide(by.plane_sets.divide(blockIdx.x, set), across), down);
  const int64_t first_plane = (sets_before * by.plane_sets.value + set) * tile.groups * kPlanes;
  if (first_plane >= p.batch * p.channels) return;
  if (threadIdx.x < tile.groups * kPlanes) {
    int64_t channel;
    const int64_t image = by.channels.divide(first_plane + threadIdx.x, channel);
    x_offsets[threadIdx.x] = image < p.batch ? image * p.x_strides.n + channel * p.x_strides.c : -1;
    y_offsets[threadIdx.x] = image * p.y_strides.n + channel * p.y_strides.c;
  }
  const int size = filter_size(p);
  for (int i = threadIdx.x; i < size; i += kThreads) filter[i] = tap_at<F>(p, i, size);
  __syncthreads();

  const int group = threadIdx.x & (tile.groups - 1);
  const int64_t* const x_offset = x_offsets + group * kPlanes;
  const int out_top = down * tile.out_h, out_left = across * tile.out_w;
  const int top = phase_of(p.rows, out_top).sample, left = phase_of(p.columns, out_left).sample;
  // Calls body(index, row, column) for this thread's share of a rectangle.
  const auto for_each_pixel = [&](int height, const Divisor& width, auto&& body) {
    const int columns = width.value;
#pragma unroll 2
    for (int i = threadIdx.x; i < height * columns * tile.groups; i += kThreads) {
      const int pixel = by.groups.divide_small(i), row = width.divide_small(pixel);
      body(i, row, pixel - row * columns);
    }
  };

  for_each_pixel(tile.in_h, by.in_w, [&](int i, int row, int column) {
    const unsigned h = static_cast<unsigned>(top) + row, w = static_cast<unsigned>(left) + column;
    const bool inside = h < p.rows.size && w < p.columns.size;
    const T* x = static_cast<const T*>(p.x) + h * p.x_strides.h + w * p.x_strides.w;
    Pack<T, kPlanes> values;
#pragma unroll
    for (int j = 0; j < kPlanes; ++j) values[j] = inside && x_offset[j] >= 0 ? x[x_offset[j]] : T{};
    input[i] = convert<F>(values);
  });
  __syncthreads();

  const auto filter_row = [&](Pixel& sum, int row, Phase column, const F* taps) {
    const Pixel* sample = input + (row * tile.in_w + column.sample - left) * tile.groups + group;
    accumulate(sum, sample, tile.groups, taps, column.tap, p.columns);
  };
  if (p.separable) {
    for_each_pixel(tile.in_h, by.out_w, [&](int i, int row, int column) {
      if (out_left + column >= p.columns.out) return;
      Pixel sum{};
      filter_row(sum, row, phase_of(p.columns, out_left + column), filter);
      filtered[i] = sum;
    });
    __syncthreads();
  }

  for_each_pixel(tile.out_h, by.out_w, [&](int, int row, int column) {
    const int h = out_top + row, w = out_left + column;
    if (h >= p.rows.out || w >= p.columns.out) return;
    const Phase vertical = phase_of(p.rows, h);
    int source = vertical.sample - top;
    Pixel sum{};
    if (p.separable) {
      const Pixel* sample = filtered + (source * tile.out_w + column) * tile.groups + group;
      accumulate(sum, sample, tile.out_w * tile.groups, filter, vertical.tap, p.rows);
    } else {
      const Phase horizontal = phase_of(p.columns, w);
      for (int tap = vertical.tap; tap < p.rows.taps; tap += p.rows.up, ++source) {
        filter_row(sum, source, horizontal, filter + tap * p.columns.taps);
      }
    }
    T* y = static_cast<T*>(p.y) + h * p.y_strides.h + w * p.y_strides.w;
#pragma unroll
    for (int j = 0; j < kPlanes; ++j) {
      if (x_offset[j] >= 0) y[y_offsets[group * kPlanes + j]] = T(sum[j] * static_cast<F>(p.gain));
    }
  });
}

}  // namespace fusedconv
