// The parameters of upfirdn2d, and which taps of its filter meet real samples and not the zeros
// between them.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv {

// out[o] = sum over k of tap[k] * upsampled[o * down + k - pad]. Positions fit in 31 bits.
struct Axis {
  int size, out, up, down, pad, taps;
};

struct Strides {
  int64_t n, c, h, w;
};

struct UpfirdnParams {
  const void* x;
  void* y;
  const void* filter;  // Contiguous, in the type that sums are taken in.
  int64_t batch, channels;
  Axis rows, columns;
  Strides x_strides, y_strides;  // x may have any; y is dense.
  bool separable;
  bool correlate;  // Otherwise tap[k] is the filter read backwards.
  double gain;
};

// An output's first tap on a real sample, and that sample. Each later one is `up` taps further.
struct Phase {
  int tap, sample;
};

__device__ inline Phase phase_of(const Axis& axis, int output) {
  const int position = output * axis.down - axis.pad;
  if (axis.up == 1) return {0, position};
  const int sample = position > 0 ? (position - 1) / axis.up + 1 : position / axis.up;
  return {sample * axis.up - position, sample};
}

__device__ inline int64_t filter_size(const UpfirdnParams& p) {
  return p.separable ? p.columns.taps : int64_t{p.rows.taps} * p.columns.taps;
}

// Reading a row-major filter backwards flips both of its axes.
template <class F>
__device__ __forceinline__ F tap_at(const UpfirdnParams& p, int64_t index, int64_t size) {
  return static_cast<const F*>(p.filter)[p.correlate ? index : size - 1 - index];
}

}  // namespace fusedconv
