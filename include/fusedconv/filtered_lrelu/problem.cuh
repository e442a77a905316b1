// The parameters of filtered_lrelu, and its definition for one value at a time.
//
// The fast paths multiply by bands of taps that are padded with zeros, so a NaN or Inf spoils more
// outputs than it should. Whatever comes out not finite is computed again from the definition.
#pragma once

#include "fusedconv/polyphase.cuh"

namespace fusedconv::filtered {

// The forward pass may write two bits for each upsampled value, and a gradient reads them in place
// of the activation. A word holds 16 rows of one column, and a plane is (blocks of rows, columns).
enum class Slopes { kNone, kWrite, kRead };
constexpr uint32_t kLeaks = 1, kBlocked = 2;
constexpr int kBlockRows = 16;

struct Filter {
  const float* taps;  // Contiguous, or null for a single 1.
  Axis rows, columns;
  bool correlate;
};

// Where the first tile begins along one axis in the input, the upsampled image and the output.
// Within any tile, upsampled[j] has input[i] * tap[i * up + up_shift - j], and output[o] has
// upsampled[j] * tap[j - o * down - down_shift].
struct Origin {
  int input, upsampled, output, up_shift, down_shift;
};

struct Params {
  const void* x;
  void* y;
  const void* bias;  // Or null.
  uint32_t* slopes;
  Filter up, down;
  Strides x_strides, y_strides;  // x may have any; y is dense.
  Origin top, left;
  Divisor tiles_across, tiles_down, groups_in_image;
  int channels, groups, groups_in_block;
  float gain, slope;             // The gain includes those of both filters.
  float limit, largest_passing;  // Inf without a clamp.
  bool clamped, bias_is_float;
  bool x_in_pairs, y_in_pairs;  // The sizes and strides keep two neighbours in a row aligned.
};

template <int Factor, int Rows, int Columns, bool Separable>
struct FilterShape {
  static constexpr int kFactor = Factor, kRows = Rows, kColumns = Columns;
  static constexpr bool kSeparable = Separable;
  static constexpr int kSize = Separable ? Columns : Rows * Columns;

  // In the order of a correlation, and zero outside the filter. A separable one has only row 0.
  static __device__ __forceinline__ float tap(const Filter& f, int row, int column) {
    if (row < 0 || row >= Rows || column < 0 || column >= Columns) return 0;
    const int index = row * Columns + column;
    return f.taps ? f.taps[f.correlate ? index : kSize - 1 - index] : 1;
  }

  static __device__ __forceinline__ float weight(const Filter& f, int row, int column) {
    return Separable ? tap(f, 0, row) * tap(f, 0, column) : tap(f, row, column);
  }
};

// Stays 0 while all that it is shown is finite, and then turns NaN.
struct Probe {
  float sum = 0;

  __device__ __forceinline__ void show(float value) { sum = fmaf(value, 0.0f, sum); }
  __device__ __forceinline__ bool is_spoiled() const { return sum != sum; }
};

__device__ __forceinline__ float leaky(float z, float gain, float slope) {
  const float value = z * gain;
  return z > 0 ? value : value * slope;
}

// Written with a comparison because min and max would swallow a NaN.
__device__ __forceinline__ float clamp(float value, float limit) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

// For a finite `z`, whose `value` is that before the clamp.
__device__ __forceinline__ uint32_t slope_bits(float z, float value, float largest_passing) {
  return (z > 0 ? 0 : kLeaks) | (fabsf(value) > largest_passing ? kBlocked : 0);
}

__device__ __forceinline__ float times_slope(float z, uint32_t bits, float gain, float slope) {
  return bits & kBlocked ? 0 : z * (bits & kLeaks ? gain * slope : gain);
}

// One channel of one image.
template <class T>
struct Plane {
  const Params& p;
  int image, channel;

  __device__ __forceinline__ const T* x() const {
    return static_cast<const T*>(p.x) + image * p.x_strides.n + channel * p.x_strides.c;
  }
  __device__ __forceinline__ T* y() const {
    return static_cast<T*>(p.y) + image * p.y_strides.n + channel * p.y_strides.c;
  }
  __device__ __forceinline__ float bias() const {
    if (!p.bias) return 0;
    if (p.bias_is_float) return static_cast<const float*>(p.bias)[channel];
    return static_cast<const T*>(p.bias)[channel];
  }
  __device__ __forceinline__ int slope_blocks() const {
    return (p.up.rows.out + kBlockRows - 1) / kBlockRows;
  }
  __device__ __forceinline__ uint32_t* slopes(int block, int column) const {
    const int64_t first = int64_t{image * p.channels + channel} * slope_blocks();
    return p.slopes + (first + block) * p.up.columns.out + column;
  }
  // Outside the upsampled image any slope will do, since a gradient is zero there.
  __device__ __forceinline__ uint32_t read_slopes(int block, int column) const {
    const bool inside =
        block >= 0 && block < slope_blocks() && column >= 0 && column < p.up.columns.out;
    return inside ? *slopes(block, column) : 0;
  }
};

template <class T, class Up>
__device__ __forceinline__ float exact_upsampled(const Plane<T>& plane, int row, int column) {
  const Params& p = plane.p;
  const Phase down = phase_of(p.up.rows, row), across = phase_of(p.up.columns, column);
  const float bias = plane.bias();
  float sum = 0;
#pragma unroll 1
  for (int i = down.tap, h = down.sample; i < Up::kRows && sum == sum; i += Up::kFactor, ++h) {
#pragma unroll 1
    for (int j = across.tap, w = across.sample; j < Up::kColumns; j += Up::kFactor, ++w) {
      if (h < 0 || h >= p.up.rows.size || w < 0 || w >= p.up.columns.size) continue;
      const float x = plane.x()[h * p.x_strides.h + w * p.x_strides.w];
      sum += (x + bias) * Up::weight(p.up, i, j);
    }
  }
  return sum;
}

template <class T, class Up, class Down, Slopes Mode>
__device__ __forceinline__ float exact_output(const Plane<T>& plane, int row, int column) {
  const Params& p = plane.p;
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < Down::kRows * Down::kColumns && sum == sum; ++tap) {
    const int i = tap / Down::kColumns, h = row * Down::kFactor - p.down.rows.pad + i;
    const int j = tap % Down::kColumns, w = column * Down::kFactor - p.down.columns.pad + j;
    if (h < 0 || h >= p.up.rows.out || w < 0 || w >= p.up.columns.out) continue;
    float z = exact_upsampled<T, Up>(plane, h, w);
    if constexpr (Mode == Slopes::kRead) {
      z = times_slope(z, *plane.slopes(h / kBlockRows, w) >> h % kBlockRows * 2, p.gain, p.slope);
    } else {
      z = clamp(leaky(z, p.gain, p.slope), p.limit);
    }
    sum += z * Down::weight(p.down, i, j);
  }
  return sum;
}

// Writes the slopes of four rows, which are one byte of a word.
template <class T, class Up>
__device__ __forceinline__ void write_exact_slopes(const Plane<T>& plane, int top, int column) {
  const Params& p = plane.p;
  uint32_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const float z = exact_upsampled<T, Up>(plane, top + i, column);
    const float value = leaky(z, p.gain, p.slope);
    const uint32_t if_nan = p.clamped && value != value ? kBlocked : 0;
    bits |= (slope_bits(z, value, p.largest_passing) | if_nan) << 2 * i;
  }
  reinterpret_cast<uint8_t*>(plane.slopes(top / kBlockRows, column))[top % kBlockRows / 4] = bits;
}

}  // namespace fusedconv::filtered
