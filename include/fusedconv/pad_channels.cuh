// Turns an image into what the fast kernels for it want, in one pass: cast, channels-last, four or
// eight channels. A thread owns four pixels, a block apart, and writes each with one store.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv {

constexpr int kThreads = 256;
constexpr int kPixelsPerThread = 4;

struct PadChannelsParams {
  const void* x;
  void* y;
  int64_t pixels, channels, stride_n, stride_c, stride_h, stride_w;
  Divisor width, height;
};

template <class From, class To, int Channels>
__global__ void __launch_bounds__(kThreads) pad_channels_kernel(const PadChannelsParams p) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kPixelsPerThread + threadIdx.x;
  Pack<From, Channels> values[kPixelsPerThread];
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    int64_t w, h;
    const int64_t n =
        p.height.divide(p.width.divide(min(first + u * kThreads, p.pixels - 1), w), h);
    const From* x =
        static_cast<const From*>(p.x) + n * p.stride_n + h * p.stride_h + w * p.stride_w;
#pragma unroll
    for (int c = 0; c < Channels; ++c) values[u][c] = c < p.channels ? x[c * p.stride_c] : From{};
  }
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    const int64_t pixel = first + u * kThreads;
    if (pixel >= p.pixels) return;
    store_pack(static_cast<To*>(p.y) + pixel * Channels, convert<To>(convert<float>(values[u])));
  }
}

}  // namespace fusedconv
