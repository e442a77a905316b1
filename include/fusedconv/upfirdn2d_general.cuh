// upfirdn2d for any filter, factors and strides. A thread owns one output and reads its taps from
// global memory, so this kernel runs only when the other two decline.
#pragma once

#include "fusedconv/polyphase.cuh"

namespace fusedconv {

constexpr int kThreads = 256;

// The samples [first, last) under an output's filter, of which the first meets `tap`.
struct Overlap {
  int first, last, tap;
};

__device__ Overlap overlap_of(const Axis& axis, int output) {
  const Phase phase = phase_of(axis, output);
  const int count = phase.tap < axis.taps ? (axis.taps - phase.tap - 1) / axis.up + 1 : 0;
  const int first = max(phase.sample, 0);
  return {first, min(phase.sample + count, axis.size), phase.tap + (first - phase.sample) * axis.up};
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    upfirdn2d_general_kernel(const UpfirdnParams p) {
  using F = Acc<T>;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.batch * p.y_strides.n) return;
  const Overlap rows = overlap_of(p.rows, index / p.y_strides.h % p.rows.out);
  const Overlap columns = overlap_of(p.columns, index / p.y_strides.w % p.columns.out);
  const T* x = static_cast<const T*>(p.x) + index / p.y_strides.n * p.x_strides.n +
               index / p.y_strides.c % p.channels * p.x_strides.c;
  const int64_t size = filter_size(p);
  F sum = 0;
  for (int h = rows.first, i = rows.tap; h < rows.last; ++h, i += p.rows.up) {
    const int64_t filter_row = p.separable ? 0 : int64_t{i} * p.columns.taps;
    F row_sum = 0;
    for (int w = columns.first, j = columns.tap; w < columns.last; ++w, j += p.columns.up) {
      row_sum += tap_at<F>(p, filter_row + j, size) * F(x[h * p.x_strides.h + w * p.x_strides.w]);
    }
    sum += p.separable ? tap_at<F>(p, i, size) * row_sum : row_sum;
  }
  static_cast<T*>(p.y)[index] = static_cast<T>(sum * static_cast<F>(p.gain));
}

}  // namespace fusedconv
