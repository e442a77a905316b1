// upfirdn2d at memory speed for the filters that StyleGAN uses, entirely in registers.
//
// A thread owns a few columns of outputs and walks down a strip of rows. It adds each input row to
// the sums of all the output rows that it reaches, and writes those that are complete. Device
// memory sees the input once, plus the rows that two strips share, and the output once. Neighbours'
// columns come from L1, and prefetching into L2 hides the latency without holding registers.

#pragma once

#include "fusedconv/polyphase.cuh"
#include "fusedconv/row_access.cuh"

namespace fusedconv {

constexpr int kThreads = 128;

// Depth is how many channels a thread has: 1 in NCHW, all 3 of channels-last RGB, or else 4.
template <int Up, int Down, int Taps, bool Separable, int Depth, int Columns>
struct Shape {
  static constexpr int kUp = Up, kDown = Down, kTaps = Taps, kDepth = Depth, kColumns = Columns;
  static constexpr bool kSeparable = Separable;
  static constexpr int kInputs = ((Columns - 1) * Down + Taps - 1) / Up + 1;
  static constexpr int kOwnInputs = Columns * Down / Up;
  static constexpr int kOpenRows = Taps / Down;
  static_assert((Up == 1 || Down == 1) && Taps % (Up * Down) == 0 && Columns % Up == 0);
};

// Prefetching pays only where a thread's own loads of a step are too few to hide the latency.
template <class T, class S>
constexpr int kStepsAhead =
    S::kUp > 1 || (sizeof(T) == 2 && (S::kDown == 1 || S::kDepth < 4)) ? 2 : 0;

struct Strips {
  Divisor depths, across, down, channels;
  int64_t threads;
  int64_t x_span;  // Elements from x's first to just past its last.
  int top, left;   // The first output, 0 or just before: where the filter's phase is zero.
  int height, steps;
  bool aligned_rows;
};

struct StreamingParams {
  UpfirdnParams problem;
  Strips strips;
};

// Reads the input rows of one thread.
template <class T, class S>
class Source {
 public:
  using Row = Pack<float, S::kInputs * S::kDepth>;

  __device__ Source(const UpfirdnParams& p, const Strips& strips, int64_t plane, int top, int left)
      : p_(p), span_(strips.x_span), row_(top) {
    offset_ = plane + top * p.x_strides.h + left * pixel_stride();
#pragma unroll
    for (int i = 0; i < S::kInputs; ++i) {
      inside_ |= static_cast<unsigned>(left) + i < p.columns.size ? 1u << i : 0;
    }
    // A shuffle with itself: otherwise the assembler saves a register by redoing this for each row.
    inside_ = __shfl_sync(~0u, inside_, threadIdx.x % kWarpSize);
  }

  __device__ __forceinline__ void prefetch(int steps_ahead) const {
    // One address in every sector of the thread's own columns, which are the middle ones.
    constexpr int kFirst = (S::kInputs - S::kOwnInputs) / 2;
    constexpr int kStep = S::kDepth == 4 ? 1 : ceil_div(32, sizeof(T) * S::kDepth);
#pragma unroll
    for (int d = 0; d < S::kDown; ++d) {
      const int rows = steps_ahead * S::kDown + d;
      if (!has_row(rows)) continue;
#pragma unroll
      for (int i = kFirst; i < kFirst + S::kOwnInputs; i += kStep) {
        if (inside_ >> i & 1) prefetch_to_l2(at(rows, i));
      }
    }
  }

  __device__ __forceinline__ void next(Row (&rows)[S::kDown]) {
    if constexpr (S::kDepth == 4) {
      load_pixels(rows);
    } else {
      load_runs(rows);
    }
    row_ += S::kDown;
    offset_ += S::kDown * p_.x_strides.h;
  }

 private:
  __device__ int64_t pixel_stride() const { return S::kDepth == 4 ? p_.x_strides.w : S::kDepth; }
  __device__ bool has_row(int d) const { return static_cast<unsigned>(row_) + d < p_.rows.size; }
  __device__ const T* at(int d, int i) const {
    return static_cast<const T*>(p_.x) + offset_ + d * p_.x_strides.h + i * pixel_stride();
  }

  __device__ __forceinline__ void load_pixels(Row (&rows)[S::kDown]) const {
    using Pixel = conditional_t<sizeof(T) == 2, uint2, uint4>;
#pragma unroll
    for (int d = 0; d < S::kDown; ++d) {
      const unsigned inside = has_row(d) ? inside_ : 0;
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
        const Pixel pixel =
            inside >> i & 1 ? __ldg(reinterpret_cast<const Pixel*>(at(d, i))) : Pixel{};
        const auto values = convert<float>(bit_cast<Pack<T, 4>>(pixel));
#pragma unroll
        for (int c = 0; c < 4; ++c) rows[d][i * 4 + c] = values[c];
      }
    }
  }

  __device__ __forceinline__ void load_runs(Row (&rows)[S::kDown]) const {
    constexpr int N = S::kInputs * S::kDepth;
    const int64_t reach = (S::kDown - 1) * p_.x_strides.h + Window<T, N>::kSpan;
    if (has_row(0) && has_row(S::kDown - 1) && offset_ >= kGranule && offset_ + reach <= span_) {
      Window<T, N> windows[S::kDown];
#pragma unroll
      for (int d = 0; d < S::kDown; ++d) windows[d].load(at(d, 0));
#pragma unroll
      for (int d = 0; d < S::kDown; ++d) {
        const auto values = windows[d].values();
#pragma unroll
        for (int i = 0; i < N; ++i) rows[d][i] = inside_ >> i / S::kDepth & 1 ? values[i] : 0;
      }
      return;
    }
    // In the padding, or at either end of the tensor.
#pragma unroll
    for (int d = 0; d < S::kDown; ++d) {
      const unsigned inside = has_row(d) ? inside_ : 0;
#pragma unroll
      for (int i = 0; i < N; ++i) rows[d][i] = inside >> i / S::kDepth & 1 ? float(at(d, 0)[i]) : 0;
    }
  }

  const UpfirdnParams& p_;
  int64_t span_, offset_;
  int row_;
  unsigned inside_ = 0;  // A bit for each of the input columns that is in the image.
};

// sum += one row filtered horizontally.
template <class S, class Row, class Sums>
__device__ __forceinline__ void add_filtered(Sums& sum, const Row& row, const float* taps) {
#pragma unroll
  for (int k = 0; k < S::kTaps; ++k) {
#pragma unroll
    for (int t = 0; t < S::kColumns; ++t) {
      if ((t * S::kDown + k) % S::kUp != 0) continue;
#pragma unroll
      for (int c = 0; c < S::kDepth; ++c) {
        sum[t * S::kDepth + c] += taps[k] * row[(t * S::kDown + k) / S::kUp * S::kDepth + c];
      }
    }
  }
}

// `adjacent` has a bit for each thread of the warp whose columns the next one's continue.
template <class T, class S, int N>
__device__ __forceinline__ void store_row(T* y, const Pack<T, N>& values, Lanes lanes,
                                          int64_t pixel_stride, bool aligned, unsigned adjacent) {
  if constexpr (S::kDepth == 4) {
#pragma unroll
    for (int t = 0; t < S::kColumns; ++t) {
      const Pack<T, 4> pixel{values[4 * t], values[4 * t + 1], values[4 * t + 2],
                             values[4 * t + 3]};
      if (lanes.contains(4 * t)) store_pack(y + t * pixel_stride, pixel);
    }
  } else {
    using Store = WarpStore<T, N>;
    __shared__ Store stores[kThreads / kWarpSize];
    Store& warp = stores[threadIdx.x / kWarpSize];
    if (!aligned) {
      if constexpr (sizeof(values) == 16) {
        warp.store_shifted(y, values, lanes, adjacent);
      } else {
        warp.template store<1>(y, values, lanes);
      }
    } else if constexpr (S::kDepth == 1 && sizeof(values) <= 16) {
      if (lanes.last > 0) store_pack(y, values);
    } else if (S::kDown == 1 && adjacent == ~0u >> 1) {
      if (lanes.last > 0) warp.store_adjacent(y, values);
    } else {
      warp.template store<Store::kWidest>(y, values, lanes);
    }
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kThreads)
    upfirdn2d_streaming_kernel(const __grid_constant__ StreamingParams all) {
  const UpfirdnParams& p = all.problem;
  const Strips& strips = all.strips;
  constexpr int N = S::kColumns * S::kDepth;
  // Spare threads repeat the last one's reads, because a warp stores together.
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t depth = 0, across, down, channel = 0, rest = min(thread, strips.threads - 1);
  if constexpr (S::kDepth == 4) rest = strips.depths.divide(rest, depth);
  int64_t image = strips.down.divide(strips.across.divide(rest, across), down);
  if constexpr (S::kDepth == 1) image = strips.channels.divide(image, channel);
  channel += depth * 4;

  const int top = strips.top + static_cast<int>(down) * strips.height;
  const int left = strips.left + static_cast<int>(across) * S::kColumns;
  Source<T, S> source(p, strips, image * p.x_strides.n + channel * p.x_strides.c,
                      (top * S::kDown - p.rows.pad) / S::kUp,
                      (left * S::kDown - p.columns.pad) / S::kUp);
  constexpr int kAhead = kStepsAhead<T, S>;
#pragma unroll
  for (int step = 1; step < kAhead; ++step) source.prefetch(step);

  constexpr int kSize = S::kSeparable ? S::kTaps : S::kTaps * S::kTaps;
  float taps[kSize];
#pragma unroll
  for (int k = 0; k < kSize; ++k) taps[k] = tap_at<float>(p, k, kSize);
  const float gain = p.gain;

  const Lanes lanes{max(-left, 0) * S::kDepth, min(p.columns.out - left, S::kColumns) * S::kDepth};
  const int first_row = max(top, 0);
  const unsigned rows =
      thread < strips.threads ? min(top + strips.height, p.rows.out) - first_row : 0;
  const unsigned adjacent =
      __ballot_sync(~0u, across + 1 < strips.across.value && thread < strips.threads) & ~0u >> 1;
  // sums[j] belongs to the output row `top + step * kUp - j`.
  Pack<float, N> sums[S::kOpenRows] = {};
  int row = top - (S::kOpenRows - 1);
  T* y = static_cast<T*>(p.y) + image * p.y_strides.n + channel * p.y_strides.c +
         row * p.y_strides.h + left * p.y_strides.w;

#pragma unroll 1
  for (int step = 0; step < strips.steps; ++step) {
    if (kAhead > 0 && step + kAhead < strips.steps) source.prefetch(kAhead);
    typename Source<T, S>::Row inputs[S::kDown];
    source.next(inputs);

    Pack<float, N> filtered[S::kDown] = {};
    if constexpr (S::kSeparable) {
#pragma unroll
      for (int d = 0; d < S::kDown; ++d) add_filtered<S>(filtered[d], inputs[d], taps);
    }
#pragma unroll
    for (int j = S::kOpenRows - 1; j >= 0; --j) {
      sums[j] = j >= S::kUp ? sums[j - S::kUp] : Pack<float, N>{};
#pragma unroll
      for (int d = 0; d < S::kDown; ++d) {
        if constexpr (S::kSeparable) {
#pragma unroll
          for (int i = 0; i < N; ++i) sums[j][i] += taps[j * S::kDown + d] * filtered[d][i];
        } else {
          add_filtered<S>(sums[j], inputs[d], taps + (j * S::kDown + d) * S::kTaps);
        }
      }
    }

#pragma unroll
    for (int u = 0; u < S::kUp; ++u, ++row, y += p.y_strides.h) {
      Pack<float, N> done = sums[S::kOpenRows - 1 - u];
#pragma unroll
      for (int i = 0; i < N; ++i) done[i] *= gain;
      const bool is_ours = static_cast<unsigned>(row - first_row) < rows;
      store_row<T, S>(y, convert<T>(done), is_ours ? lanes : Lanes{0, 0}, p.y_strides.w,
                      strips.aligned_rows, adjacent);
    }
  }
}

}  // namespace fusedconv
