// filtered_lrelu's arithmetic in float32, for any type and GPU.
//
// A thread takes one upsampled column and walks down it in blocks of 16 rows, with the rows that
// its filters still need in registers. After a barrier, it takes 8 rows of one output column at a
// time. A tile's shift moves the taps within a table that is padded with zeros, so that every index
// into registers is a constant.
#pragma once

#include "fusedconv/filtered_lrelu/tile.cuh"

namespace fusedconv::filtered {

template <class S>
class Scalar {
  using T = typename S::T;
  using Up = typename S::Up;
  using Down = typename S::Down;

  static constexpr int kUpTaps = Up::kRows + S::kUp - 1, kDownTaps = Down::kRows + S::kDown - 1;
  static constexpr int kSamples = S::kUpColumns / S::kUp;  // Along a row, for one upsampled value.
  static constexpr int kInputRows = (Up::kRows + 14) / S::kUp + 1;  // For one block.
  static constexpr int kNewRows =
      kBlockRows / S::kUp < kInputRows ? kBlockRows / S::kUp : kInputRows;
  static constexpr int kHaloRows = S::kHaloBlocks * kBlockRows, kRowsAtOnce = 8;
  static_assert(ceil_div(kTileColumns - 1 + S::kUp, S::kUp) + kSamples <= S::kInColumns);

  // Columns that neighbouring outputs read together are neighbours, and so in different banks.
  static __device__ __forceinline__ int middle_offset(unsigned column) {
    return column % S::kDown * (kTileColumns / S::kDown) + column / S::kDown;
  }

 public:
  using Stored = float;
  static constexpr int kThreads = kTileColumns, kBlocksAtOnce = 4;

  // Of the taps that run down a column, those for each column of the filter.
  struct alignas(16) Memory {
    float up_downward[Up::kSeparable ? 1 : S::kUpColumns][round_up(kUpTaps, 4)];
    float down_downward[Down::kSeparable ? 1 : Down::kColumns][round_up(kDownTaps, 4)];
    float down_along[round_up(Down::kColumns, 4)];
    float middle[S::kMiddleRows][kTileColumns];
  };

  // A barrier must follow.
  __device__ __forceinline__ Scalar(const Params& p, Memory& memory) : p_(p), memory_(memory) {
    fill<Up>(memory.up_downward, p.up, p.top.up_shift - (S::kUp - 1));
    fill<Down>(memory.down_downward, p.down, -p.top.down_shift);
    if (threadIdx.x < Down::kColumns)
      memory.down_along[threadIdx.x] = Down::tap(p.down, 0, threadIdx.x);
    const int shift = p.left.up_shift - static_cast<int>(threadIdx.x);
    phase_ = shift & (S::kUp - 1);
    first_sample_ = (phase_ - shift) / S::kUp;
    if constexpr (Up::kSeparable) {
#pragma unroll
      for (int i = 0; i < kSamples; ++i) up_along_[i] = Up::tap(p.up, 0, phase_ + i * S::kUp);
    }
  }

  __device__ __forceinline__ void first_half(const Plane<T>& plane, const Tile& tile,
                                             const float* input) const {
    const int column = threadIdx.x;
    if (column >= tile.columns * S::kDown + most(Down::kColumns - S::kDown, 0)) return;
    input += first_sample_;
    float* const middle = memory_.middle[0] + middle_offset(column);
    const int first_block = tile.upsampled_top / kBlockRows, left = tile.upsampled_left + column;
    const int blocks = (tile.rows * S::kDown + kBlockRows - 1) / kBlockRows + S::kHaloBlocks;
    float widened[kInputRows], activated[kHaloRows + kBlockRows] = {};
    Probe probe;
    if constexpr (Up::kSeparable) {
#pragma unroll
      for (int i = kNewRows; i < kInputRows; ++i) widened[i] = widen(input, i - kNewRows);
    }
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, input += kBlockRows / S::kUp * S::kInPitch) {
      uint32_t bits = S::kMode == Slopes::kRead ? plane.read_slopes(first_block + block, left) : 0;
      float z[kBlockRows] = {};
      upsample(input, widened, z);
#pragma unroll
      for (int i = 0; i < kHaloRows; ++i) activated[i] = activated[i + kBlockRows];
#pragma unroll
      for (int i = 0; i < kBlockRows; ++i) {
        const float value = leaky(z[i], p_.gain, p_.slope);
        activated[kHaloRows + i] = S::kMode == Slopes::kRead
                                       ? times_slope(z[i], bits >> 2 * i, p_.gain, p_.slope)
                                       : clamp(value, p_.limit);
        if constexpr (S::kMode == Slopes::kWrite) {
          bits |= slope_bits(z[i], value, p_.largest_passing) << 2 * i;
          probe.show(z[i]);
        }
      }
      if (S::kMode == Slopes::kWrite && block < tile.slope_blocks && column < tile.slope_columns)
        *plane.slopes(first_block + block, left) = bits;
      write_middle(middle, block, activated);
    }
    if (S::kMode == Slopes::kWrite && probe.is_spoiled()) {
#pragma unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) mend_slopes<S>(plane, tile, quarter, column);
    }
  }

  __device__ __forceinline__ void second_half(const Tile& tile, float* output) const {
    const int strips = (tile.rows + kRowsAtOnce - 1) / kRowsAtOnce;
#pragma unroll 1
    for (int item = threadIdx.x; item < strips * S::kOutColumns; item += kThreads) {
      const int top = item / S::kOutColumns * kRowsAtOnce, column = item % S::kOutColumns;
      if (column >= tile.columns) continue;
      // Rows beyond the image read stale values, and are never stored.
      float sums[kRowsAtOnce] = {};
      if constexpr (Down::kSeparable) {
#pragma unroll
        for (int tap = 0; tap < Down::kColumns; ++tap) {
#pragma unroll
          for (int i = 0; i < kRowsAtOnce; ++i)
            sums[i] +=
                memory_.middle[top + i][column + middle_offset(tap)] * memory_.down_along[tap];
        }
      } else {
#pragma unroll 1
        for (int tap = 0; tap < Down::kColumns; ++tap) {
          float values[(kRowsAtOnce - 1) * S::kDown + kDownTaps];
#pragma unroll
          for (int i = 0; i < sizeof(values) / sizeof(float); ++i)
            values[i] = memory_.middle[top * S::kDown + i][column + middle_offset(tap)];
          float part[kRowsAtOnce] = {};  // One long sum would round more.
          add_downsampled(part, values, memory_.down_downward[tap]);
#pragma unroll
          for (int i = 0; i < kRowsAtOnce; ++i) sums[i] += part[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) output[(top + i) * S::kOutPitch + column] = sums[i];
    }
  }

 private:
  template <class Shape, int Columns, int Taps>
  static __device__ __forceinline__ void fill(float (&table)[Columns][Taps], const Filter& f,
                                              int first_tap) {
    for (int i = threadIdx.x; i < Columns * Taps; i += kThreads) {
      const int column = i / Taps, tap = first_tap + i % Taps;
      table[column][i % Taps] =
          Shape::kSeparable ? Shape::tap(f, 0, tap) : Shape::tap(f, tap, column);
    }
  }

  __device__ __forceinline__ float widen(const float* input, int row) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSamples; ++i) sum += input[row * S::kInPitch + i] * up_along_[i];
    return sum;
  }

  static __device__ __forceinline__ void add_upsampled(float (&z)[kBlockRows], const float* values,
                                                       const float* taps) {
#pragma unroll
    for (int tap = 0; tap < kUpTaps; ++tap) {
#pragma unroll
      for (int row = 0; row < kBlockRows; ++row) {
        const int position = row + tap - (S::kUp - 1);
        if (position % S::kUp == 0) z[row] += values[position / S::kUp] * taps[tap];
      }
    }
  }

  template <int Count>
  static __device__ __forceinline__ void add_downsampled(float (&sums)[Count], const float* values,
                                                         const float* taps) {
#pragma unroll
    for (int tap = 0; tap < kDownTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += values[i * S::kDown + tap] * taps[tap];
    }
  }

  // With a separable filter, `rows` brings the last block's input rows, upsampled along themselves.
  __device__ __forceinline__ void upsample(const float* input, float (&rows)[kInputRows],
                                           float (&z)[kBlockRows]) const {
    if constexpr (Up::kSeparable) {
#pragma unroll
      for (int i = 0; i < kInputRows; ++i)
        rows[i] = i + kNewRows < kInputRows ? rows[i + kNewRows] : widen(input, i);
      add_upsampled(z, rows, memory_.up_downward[0]);
    } else {
#pragma unroll 1
      for (int sample = 0; sample < kSamples; ++sample) {
#pragma unroll
        for (int i = 0; i < kInputRows; ++i) rows[i] = input[i * S::kInPitch + sample];
        add_upsampled(z, rows, memory_.up_downward[phase_ + sample * S::kUp]);
      }
    }
  }

  // `activated` ends with the rows of `block`.
  __device__ __forceinline__ void write_middle(float* middle, int block,
                                               const float* activated) const {
    if constexpr (Down::kSeparable) {
      if (block < S::kHaloBlocks) return;
      constexpr int kRows = kBlockRows / S::kDown;
      float sums[kRows] = {};
      add_downsampled(sums, activated, memory_.down_downward[0]);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        middle[((block - S::kHaloBlocks) * kRows + i) * kTileColumns] = sums[i];
    } else {
#pragma unroll
      for (int i = 0; i < kBlockRows; ++i)
        middle[(block * kBlockRows + i) * kTileColumns] = activated[kHaloRows + i];
    }
  }

  const Params& p_;
  Memory& memory_;
  int phase_, first_sample_;
  float up_along_[kSamples];
};

}  // namespace fusedconv::filtered
