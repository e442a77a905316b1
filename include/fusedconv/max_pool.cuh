// Channels-last max pooling. A thread owns 16 bytes of one output pixel. Overlapping windows meet
// in the caches, so device memory sees the input and the output once. For training it also writes
// one byte an output, where PyTorch writes eight.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv {

constexpr int kThreads = 256;

// A NaN wins, as in PyTorch.
template <class T, int N>
__device__ __forceinline__ void keep_larger(Pack<T, N>& best, const Pack<T, N>& other) {
  if constexpr (sizeof(T) == 2 && __CUDA_ARCH__ >= 800) {
    auto pairs = bit_cast<Words<T, N>>(best);
    const auto others = bit_cast<Words<T, N>>(other);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = larger<T>(pairs[i], others[i]);
    best = bit_cast<Pack<T, N>>(pairs);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Acc<T> value = other[i];
      if (value > static_cast<Acc<T>>(best[i]) || isnan(value)) best[i] = other[i];
    }
  }
}

template <class T, int N>
struct Tap {
  Pack<T, N> values;
  int place;
};

// A thread's place in a channels-last tensor, counted in packs of 16 bytes.
struct Place {
  int64_t index, image, pack;
  int row, column;
};

struct Places {
  int64_t count;
  Divisor per_pixel, per_row, per_image;

  __device__ __forceinline__ Place mine() const {
    const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    int64_t pack, column, row;
    const int64_t image =
        per_image.divide(per_row.divide(per_pixel.divide(index, pack), column), row);
    return {index, image, pack, static_cast<int>(row), static_cast<int>(column)};
  }
};

// For an aligned tensor whose pixels are multiples of 16 bytes. In the backward pass x is the
// output's gradient and y the input's.
struct MaxPoolParams {
  const void* x;
  void* y;
  uint8_t* taps;  // Each maximum's place in its window, row by row.
  int channels, in_h, in_w, out_h, out_w;
  int kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
  Places places;  // Of y.
  Divisor by_stride_h, by_stride_w;
};

// Window is the side of a square window, or 0 for any other.
template <class T, int Window, bool KeepTaps>
__global__ void __launch_bounds__(kThreads)
    max_pool_kernel(const MaxPoolParams p) {
  constexpr int N = 16 / sizeof(T);
  const Place at = p.places.mine();
  if (at.index >= p.places.count) return;
  const T* x = static_cast<const T*>(p.x) + at.image * p.in_h * p.in_w * p.channels + at.pack * N;
  const int top = at.row * p.stride_h - p.pad_h, left = at.column * p.stride_w - p.pad_w;

  // A tap in the padding repeats the nearest pixel, which is in the window anyway.
  const auto tap = [&](int i, int j) {
    const int h = min(max(top + i, 0), p.in_h - 1), w = min(max(left + j, 0), p.in_w - 1);
    return Tap<T, N>{load_pack<N>(x + (int64_t{h} * p.in_w + w) * p.channels),
                     (h - top) * p.kernel_w + w - left};
  };
  const Tap<T, N> first = tap(0, 0);
  Pack<T, N> best = first.values;
  Pack<uint8_t, N> taps;
#pragma unroll
  for (int k = 0; k < N; ++k) taps[k] = first.place;
  const auto visit = [&](const Tap<T, N>& next) {
    if constexpr (KeepTaps) {
      // The first maximum or the last NaN, as in PyTorch.
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const Acc<T> value = next.values[k];
        if (value > static_cast<Acc<T>>(best[k]) || isnan(value)) taps[k] = next.place;
      }
    }
    keep_larger(best, next.values);
  };
  if constexpr (Window > 0) {
#pragma unroll
    for (int i = 1; i < Window * Window; ++i) visit(tap(i / Window, i % Window));
  } else {
    for (int i = 0; i < p.kernel_h; ++i) {
      for (int j = 0; j < p.kernel_w; ++j) visit(tap(i, j));
    }
  }
  store_pack(static_cast<T*>(p.y) + at.index * N, best);
  if constexpr (KeepTaps) store_pack(p.taps + at.index * N, taps);
}

// A thread owns 16 bytes of one input pixel and gathers from the windows over it, without atomics.
// With Overlaps above 0, no more than that many lie over it along either axis.
template <class T, int Overlaps>
__global__ void __launch_bounds__(kThreads)
    max_pool_grad_kernel(const MaxPoolParams p) {
  constexpr int N = 16 / sizeof(T);
  const Place at = p.places.mine();
  if (at.index >= p.places.count) return;
  const int h = at.row + p.pad_h, w = at.column + p.pad_w;
  Pack<Acc<T>, N> sum{};
  const int last_row = min(p.by_stride_h.divide_small(h), p.out_h - 1);
  const int last_column = min(p.by_stride_w.divide_small(w), p.out_w - 1);
  const int64_t last =
      ((at.image * p.out_h + last_row) * p.out_w + last_column) * p.channels + at.pack * N;
  // The pixel's place in the window that lies this many before the last, or -1 if it is outside.
  const auto tap_at = [](int position, int window, int stride, int kernel) {
    return window >= 0 && position - window * stride < kernel ? position - window * stride : -1;
  };
  const auto tap_row = [&](int i) { return tap_at(h, last_row - i, p.stride_h, p.kernel_h); };
  const auto tap_column = [&](int j) { return tap_at(w, last_column - j, p.stride_w, p.kernel_w); };
  struct Window {
    Words<T, N> dy;
    Words<uint8_t, N> taps;
  };
  const auto load = [&](int i, int j) {
    const int64_t offset = last - (int64_t{i} * p.out_w + j) * p.channels;
    return Window{load_words<N>(static_cast<const T*>(p.x) + offset, AllLanes{}),
                  load_words<N>(p.taps + offset, AllLanes{})};
  };
  const auto add = [&](const Window& window, int i, int j) {
    const auto dy = unpack<Acc<T>, T, N>(window.dy);
    const auto taps = bit_cast<Pack<uint8_t, N>>(window.taps);
#pragma unroll
    for (int k = 0; k < N; ++k)
      sum[k] += taps[k] == tap_row(i) * p.kernel_w + tap_column(j) ? dy[k] : 0;
  };
  if constexpr (Overlaps > 0) {
    Window windows[Overlaps * Overlaps];
    const auto for_each = [&](auto&& visit) {
#pragma unroll
      for (int k = 0; k < Overlaps * Overlaps; ++k) {
        if (min(tap_row(k / Overlaps), tap_column(k % Overlaps)) >= 0)
          visit(windows[k], k / Overlaps, k % Overlaps);
      }
    };
    for_each([&](Window& window, int i, int j) { window = load(i, j); });
    for_each(add);
  } else {
    for (int i = 0; tap_row(i) >= 0; ++i) {
      for (int j = 0; tap_column(j) >= 0; ++j) add(load(i, j), i, j);
    }
  }
  store_pack(static_cast<T*>(p.y) + at.index * N, convert<T>(sum));
}

}  // namespace fusedconv
