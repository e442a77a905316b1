// A copy between tensors with different innermost dimensions, such as channels-last to NCHW.
//
// A block takes a tile of 4,096 elements through shared memory. It reads along the source's
// innermost dimension and writes along the result's, eight elements at a time where that is
// aligned.
#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv::transpose {

constexpr int kThreads = 256, kLanes = 8, kTileElements = 4096, kOuterDimensions = 3;
constexpr int kPacksPerThread = kTileElements / kLanes / kThreads;

// Columns are the source's innermost dimension, and rows the result's.
struct Params {
  const void* x;
  void* y;
  int rows, columns;
  int64_t x_row_stride, y_column_stride;
  int64_t x_strides[kOuterDimensions], y_strides[kOuterDimensions];
  Divisor tiles_across, tiles_down, sizes[kOuterDimensions];
};

template <class From, class To, int Rows>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Params p) {
  constexpr int kColumns = kTileElements / Rows;
  // An odd number of pairs, so that a column spreads over the banks.
  __shared__ Pack<To, 2> tile[Rows][kColumns / 2 + 1];
  int across, down;
  int outer = p.tiles_down.divide_small(p.tiles_across.divide_small(blockIdx.x, across), down);
  const int top = down * Rows, left = across * kColumns;
  const From* x = static_cast<const From*>(p.x) + top * p.x_row_stride + left;
  To* y = static_cast<To*>(p.y) + left * p.y_column_stride + top;
#pragma unroll
  for (int d = 0; d < kOuterDimensions; ++d) {
    int place;
    outer = p.sizes[d].divide_small(outer, place);
    x += place * p.x_strides[d], y += place * p.y_strides[d];
  }
  const int rows = p.rows - top, columns = p.columns - left;
  await_earlier_kernels();

  Words<From, kLanes> loaded[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const unsigned first = (threadIdx.x + i * kThreads) * kLanes;
    const int row = first / kColumns, column = first % kColumns;
    loaded[i] = load_words<kLanes>(x + row * p.x_row_stride + column,
                                   lanes_before<kLanes>(column, row < rows ? columns : 0));
  }
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const unsigned first = (threadIdx.x + i * kThreads) * kLanes;
    auto values = bit_cast<Pack<From, kLanes>>(loaded[i]);
#pragma unroll
    for (int k = 0; k < kLanes; k += 2) {
      Pack<To, 2>& pair = tile[first / kColumns][(first % kColumns + k) / 2];
      if constexpr (is_same_v<From, To>) {
        pair = {{values[k], values[k + 1]}};
      } else {
        pair = convert<To>(Pack<float, 2>{{values[k], values[k + 1]}});
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const unsigned first = (threadIdx.x + i * kThreads) * kLanes;
    const int column = first / Rows, row = first % Rows;
    Pack<To, kLanes> values;
#pragma unroll
    for (int k = 0; k < kLanes; ++k) values[k] = tile[row + k][column / 2][column % 2];
    store_pack(y + column * p.y_column_stride + row, values,
               lanes_before<kLanes>(row, column < columns ? rows : 0));
  }
}

}  // namespace fusedconv::transpose
