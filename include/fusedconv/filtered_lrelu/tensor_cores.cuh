// filtered_lrelu's arithmetic for 16-bit types, as products with banded matrices.
//
// A warp takes 16 upsampled columns and walks down them in blocks of 16 rows. Upsampling along and
// down, the activation and downsampling down the columns all stay in its registers. There a thread
// has rows 4t to 4t + 3 of columns g and g + 8, where g = lane / 4 and t = lane % 4. After a
// barrier, a warp takes 8 output columns and downsamples along the rows.
//
// A filter that is not separable is a sum over its rows, each a band that runs along a row of the
// image. For 128 outputs with up 2, down 2 and 12 taps, a warp runs 32 products, or 68 if the
// second filter is 12 x 12, and the halo adds about a fifth.
#pragma once

#include "fusedconv/filtered_lrelu/bands.cuh"
#include "fusedconv/filtered_lrelu/tile.cuh"

namespace fusedconv::filtered {

// The first above `value`, which is not negative, within 2 to the powers -Most and Most.
template <int Most>
__device__ __forceinline__ float power_of_two_above(float value) {
  const int exponent = (__float_as_int(value) >> 23) + 1;
  return __int_as_float(min(max(exponent, 127 - Most), 127 + Most) << 23);
}

// Dividing by this keeps the taps, and the sums between two passes, within float16's range.
template <class Shape>
__device__ __forceinline__ float magnitude(const Filter& f) {
  float largest = f.taps ? 0 : 1;
  for (int i = lane(); f.taps && i < Shape::kSize; i += kWarpSize)
    largest = fmaxf(largest, fabsf(f.taps[i]));
#pragma unroll
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, offset));
  return power_of_two_above<30>(largest);
}

template <class S>
class TensorCores {
  using T = typename S::T;
  using Up = typename S::Up;
  using Down = typename S::Down;
  static_assert(Up::kSeparable || S::kUp <= 2);

  static constexpr int kAlongSteps = S::kWindowColumns / 16, kDownwardSteps = S::kWindowRows / 16;
  static constexpr int kUpAlongBands =
      (Up::kSeparable ? S::kWindowKinds : S::kUpRows) * kAlongSteps;
  static constexpr int kUpDownwardBands = Up::kSeparable ? S::kWindowKinds * 2 * kDownwardSteps : 1;
  static constexpr int kDownDownwardBands = Down::kSeparable ? S::kDown + S::kHaloBlocks : 1;
  static constexpr int kDownSteps = S::kDownWindow / 16;
  static constexpr int kDownRows = Down::kSeparable ? 1 : Down::kRows;
  static constexpr int kRowStep = Down::kSeparable ? 1 : S::kDown;
  static constexpr int kOutBlocks = S::kOutRows / kBlockRows, kMiddlePitch = kTileColumns + 8;

  // Rows that one fragment reads are neighbours, and so in different banks.
  static __device__ __forceinline__ int middle_offset(unsigned row) {
    return (row % kRowStep * (S::kMiddleRows / kRowStep) + row / kRowStep) * kMiddlePitch;
  }

 public:
  using Stored = T;
  static constexpr int kThreads = 2 * kTileColumns;
  // Other blocks hide a block's loads and barriers. Three leave a thread 80 registers, and
  // may spill a few words that it reads once a tile.
  static constexpr bool kIsLight = S::kDown <= 2 && kAlongSteps == 1 && kDownwardSteps == 1;
  static constexpr int kBlocksAtOnce = kIsLight ? 3 : 2;

  struct Memory {
    BandTable<Left, kUpAlongBands> up_along;
    BandTable<Right, kUpDownwardBands> up_downward;
    BandTable<Left, kDownDownwardBands> down_downward;
    BandTable<Right, kDownRows * kDownSteps> down_along;
    T middle[S::kMiddleRows * kMiddlePitch];
  };

  // A barrier must follow.
  __device__ __forceinline__ TensorCores(const Params& p, Memory& memory) : p_(p), memory_(memory) {
    const float up = magnitude<Up>(p.up), down = magnitude<Down>(p.down);
    // The gain costs nothing: activated values count in a power of two, and a band has the rest.
    const float gain = fabsf(p.gain) * (Up::kSeparable ? up * up : up);
    const float unit = power_of_two_above<90>(gain) / 2;
    const float up_scale = 1 / up, last_up_scale = gain / unit / up, down_scale = 1 / down;
    out_scale_ = copysignf(unit, p.gain) * (Down::kSeparable ? down * down : down);
    limits_ = round_pair<T>(p.limit / unit, p.limit / unit);
    largest_passing_ = p.largest_passing / unit;
    memory.up_along.template fill<T, kThreads>([&](int band, int column, int term) {
      const int kind = band / kAlongSteps, early = Up::kSeparable ? kind * S::kEarly : 0;
      const int input = band % kAlongSteps * 16 + term - early;
      const int tap = input * S::kUp + p.left.up_shift - column;
      if constexpr (Up::kSeparable) return up_scale * Up::tap(p.up, 0, tap);
      return last_up_scale * Up::tap(p.up, kind, tap);
    });
    if constexpr (Up::kSeparable) {
      memory.up_downward.template fill<T, kThreads>([&](int band, int pair, int term) {
        const int parity = band % 2, step = band / 2 % kDownwardSteps;
        const int input = step * 16 + term - band / 2 / kDownwardSteps * S::kEarly;
        const int tap = input * S::kUp + p.top.up_shift - 2 * pair - parity;
        return last_up_scale * Up::tap(p.up, 0, tap);
      });
    }
    // Without a separable filter this is the identity, which only turns the block around.
    memory.down_downward.template fill<T, kThreads>([&](int band, int row, int term) -> float {
      const int source = band * kBlockRows + term % 8 * 2 + term / 8;
      if constexpr (!Down::kSeparable) return source == row;
      return down_scale * Down::tap(p.down, 0, source - row * S::kDown - p.top.down_shift);
    });
    memory.down_along.template fill<T, kThreads>([&](int band, int column, int term) {
      const int source = band % kDownSteps * 16 + term;
      return down_scale * Down::tap(p.down, band / kDownSteps, source - column * S::kDown);
    });
  }

  __device__ __forceinline__ void first_half(const Plane<T>& plane, const Tile& tile,
                                             const T* input) const {
    const int warp = threadIdx.x / kWarpSize;
    if (warp * 16 >= (tile.columns - 1) / 8 * 8 * S::kDown + S::kDownWindow) return;
    Walk{*this, plane, tile, warp, input + S::window_start(warp)}.run();
  }

  __device__ __forceinline__ void second_half(const Tile& tile, T* output) const {
    const int top = Down::kSeparable ? 0 : p_.top.down_shift;
#pragma unroll 1
    for (int left = threadIdx.x / kWarpSize * 8; left < tile.columns; left += kThreads / 4) {
      Sums sums[kOutBlocks] = {};
#pragma unroll 2
      for (int row = 0; row < kDownRows; ++row) {
        const T* const start = memory_.middle + middle_offset(top + row) +
                               lane() % 16 * kMiddlePitch + left * S::kDown;
#pragma unroll
        for (int step = 0; step < kDownSteps; ++step) {
          const Band<Right> band = memory_.down_along[row * kDownSteps + step];
          // Blocks beyond the image read stale rows, and are never stored.
#pragma unroll
          for (int i = 0; i < kOutBlocks; ++i)
            add_product<T>(sums[i], load_left(start + i * 16 * kMiddlePitch + step * 16), band);
        }
      }
#pragma unroll
      for (int i = 0; i < kOutBlocks; ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = i * kBlockRows + half * 8 + lane() / 4;
          pair_at(output + row * S::kOutPitch + left) =
              round_pair<T>(sums[i][2 * half] * out_scale_, sums[i][2 * half + 1] * out_scale_);
        }
      }
    }
  }

 private:
  // This thread's two of the eight values from `row` on.
  static __device__ __forceinline__ uint32_t& pair_at(T* row) {
    return reinterpret_cast<uint32_t*>(row)[lane() % 4];
  }

  // One warp's way down its columns. All indices are constants, so the arrays are registers, and
  // each element lives only while its window is being read.
  struct Walk {
    // A rounding before the activation would move values across its bend, and spoil their slopes.
    // The remainder of an overflow also turns it into a NaN, which the clamp cannot hide.
    static constexpr bool kKeepsRemainders = S::kMode != Slopes::kRead;

    const TensorCores& owner;
    const Plane<T>& plane;
    const Tile& tile;
    int warp;
    const T* input;

    Band<Left> up_along[kAlongSteps];
    Band<Right> up_downward[kUpDownwardBands];
    Right widened[S::kInRows / 8], widened_remainders[S::kInRows / 8];  // Of 8 input rows.
    Right activated[S::kBlocks][2];                                     // Columns 0-7 and 8-15.
    uint32_t slope_words[ceil_div(S::kBlocks, 2)];  // Each half of the warp has one block's.
    uint8_t* slope_bytes;
    int slope_blocks[2];  // That each of its columns writes.
    Probe probe;

    __device__ __forceinline__ void run() {
      const Memory& memory = owner.memory_;
      const int first_block = tile.upsampled_top / kBlockRows;
      const int left = tile.upsampled_left + warp * 16;
      if constexpr (S::kMode == Slopes::kRead) {
#pragma unroll
        for (int i = 0; i < ceil_div(S::kBlocks, 2); ++i)
          slope_words[i] = plane.read_slopes(first_block + 2 * i + lane() / 16, left + lane() % 16);
      } else if constexpr (S::kMode == Slopes::kWrite) {
        slope_bytes = reinterpret_cast<uint8_t*>(plane.slopes(first_block, left)) + lane();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const bool is_own = warp * 16 + half * 8 + lane() / 4 < tile.slope_columns;
          slope_blocks[half] = is_own ? tile.slope_blocks : 0;
        }
      }
      if constexpr (Up::kSeparable) {
#pragma unroll
        for (int i = 0; i < kAlongSteps; ++i)
          up_along[i] = memory.up_along[warp % S::kWindowKinds * kAlongSteps + i];
#pragma unroll
        for (int i = 0; i < kUpDownwardBands; ++i) up_downward[i] = memory.up_downward[i];
      }
      if constexpr (S::kHaloBlocks > 0) advance<0, S::kHaloBlocks>();
      from_output_block<0>();
      if constexpr (S::kMode == Slopes::kWrite) {
        if (!probe.is_spoiled()) return;
#pragma unroll 1
        for (int column = lane() / 4; column < 16; column += 8)
          mend_slopes<S>(plane, tile, lane() % 4, warp * 16 + column);
      }
    }

    template <int Block>
    __device__ __forceinline__ void from_output_block() {
      advance<S::kHaloBlocks + Block * S::kDown, S::kDown>();
      if constexpr (Down::kSeparable) write_middle(Block, Block * S::kDown);
      if constexpr (Block + 1 < kOutBlocks) {
        if ((Block + 1) * kBlockRows < tile.rows) from_output_block<Block + 1>();
      }
    }

    // Upsamples and activates `Count` blocks.
    template <int First, int Count>
    __device__ __forceinline__ void advance() {
      Sums z[Count][2] = {};  // The even rows and the odd ones.
      if constexpr (!Up::kSeparable) upsample_by_rows(First, z);
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if constexpr (Up::kSeparable) upsample_separably(First + i, z[i]);
        activate(First + i, z[i]);
        if constexpr (!Down::kSeparable) write_middle(First + i, First + i);
      }
    }

    __device__ __forceinline__ void widen(int group) {
      Sums sums{};
      const T* const row = input + (group * 8 + lane() % 8) * S::kInPitch;
#pragma unroll
      for (int i = 0; i < kAlongSteps; ++i)
        add_product<T>(sums, up_along[i], load_right(row + 16 * i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float first = sums[2 * half], second = sums[2 * half + 1];
        widened[group][half] = round_pair<T>(first, second);
        if constexpr (kKeepsRemainders)
          widened_remainders[group][half] = remainders<T>(first, second, widened[group][half]);
      }
    }

    static __device__ __forceinline__ Left joined(const Right* groups) {
      return {groups[0][0], groups[0][1], groups[1][0], groups[1][1]};
    }

    __device__ __forceinline__ void upsample_separably(int block, Sums (&z)[2]) {
      constexpr int kGroups = S::kWindowRows / 8;
      const int first = S::window_start(block) / 8;
      const int done = block == 0 ? 0 : S::window_start(block - 1) / 8 + kGroups;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        if (first + i >= done) widen(first + i);
      }
#pragma unroll
      for (int step = 0; step < kDownwardSteps; ++step) {
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
          const int kind = block % S::kWindowKinds, group = first + 2 * step;
          const Band<Right>& band = up_downward[(kind * kDownwardSteps + step) * 2 + parity];
          if constexpr (kKeepsRemainders)
            add_product<T>(z[parity], joined(widened_remainders + group), band.high);
          add_product<T>(z[parity], joined(widened + group), band);
        }
      }
    }

    template <int Count>
    __device__ __forceinline__ void upsample_by_rows(int first, Sums (&z)[Count][2]) {
#pragma unroll 2
      for (int sample = 0; sample < S::kUpRows / S::kUp; ++sample) {
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
          const int shift = owner.p_.top.up_shift - parity, phase = shift & (S::kUp - 1);
          const int row = (first * kBlockRows + lane() % 8 * 2 + phase - shift) / S::kUp + sample;
#pragma unroll
          for (int step = 0; step < kAlongSteps; ++step) {
            const Band<Left> band =
                owner.memory_.up_along[(sample * S::kUp + phase) * kAlongSteps + step];
#pragma unroll
            for (int i = 0; i < Count; ++i) {
              const T* const start = input + (row + i * kBlockRows / S::kUp) * S::kInPitch;
              add_product<T>(z[i][parity], band, load_right(start + 16 * step));
            }
          }
        }
      }
    }

    // A thread's eight values of a block: four rows of one column, and then of the other.
    static __device__ __forceinline__ float value_of(const Sums (&z)[2], int i) {
      return z[i % 2][i / 2];
    }

    // Few values meet the clamp, so those take a branch.
    __device__ __forceinline__ void apply_slopes(int block, float (&values)[8]) const {
      uint32_t bits[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int holder = block % 2 * 16 + half * 8 + lane() / 4;
        bits[half] = __shfl_sync(~0u, slope_words[block / 2], holder) >> lane() % 4 * 8;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (bits[i / 4] & kLeaks << i % 4 * 2) values[i] *= owner.p_.slope;
      }
      if (!__any_sync(~0u, (bits[0] | bits[1]) & kBlocked * 0x55)) return;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (bits[i / 4] & kBlocked << i % 4 * 2) values[i] = 0;
      }
    }

    __device__ __forceinline__ void write_slopes(int block, const Sums (&z)[2],
                                                 const float (&values)[8]) {
      uint32_t bits[2] = {};
      bool all_pass = true;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!(value_of(z, i) > 0)) bits[i / 4] |= kLeaks << i % 4 * 2;
        all_pass &= fabsf(values[i]) < owner.largest_passing_;
      }
      if (__any_sync(~0u, !all_pass)) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (fabsf(values[i]) > owner.largest_passing_) bits[i / 4] |= kBlocked << i % 4 * 2;
          probe.show(values[i]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (block < slope_blocks[half]) slope_bytes[half * 8 * 4] = bits[half];
      }
      slope_bytes += owner.p_.up.columns.out * 4;
    }

    __device__ __forceinline__ void activate(int block, const Sums (&z)[2]) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = value_of(z, i);
        if constexpr (S::kMode != Slopes::kRead) values[i] = leaky(values[i], 1, owner.p_.slope);
      }
      if constexpr (S::kMode == Slopes::kRead) apply_slopes(block, values);
      if constexpr (S::kMode == Slopes::kWrite) write_slopes(block, z, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, parity = i % 2;
        const uint32_t pair =
            round_pair<T>(values[4 * half + parity], values[4 * half + parity + 2]);
        activated[block][half][parity] =
            S::kMode == Slopes::kRead ? pair : clamp_pair<T>(pair, owner.limits_);
      }
    }

    // Makes 16 rows of the middle from the activated blocks from `first` on.
    __device__ __forceinline__ void write_middle(int block, int first) {
      Sums sums[2] = {};
#pragma unroll
      for (int i = 0; i < kDownDownwardBands; ++i) {
        const Band<Left> band = owner.memory_.down_downward[i];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if constexpr (Down::kSeparable)
            add_product<T>(sums[half], band.low, activated[first + i][half]);
          add_product<T>(sums[half], band.high, activated[first + i][half]);
        }
      }
      T* const start = owner.memory_.middle + middle_offset(lane() / 4) + warp * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2, lower = i / 2;
        pair_at(start + middle_offset(block * kBlockRows + lower * 8) + half * 8) =
            round_pair<T>(sums[half][2 * lower], sums[half][2 * lower + 1]);
      }
    }
  };

  const Params& p_;
  Memory& memory_;
  float out_scale_, largest_passing_;
  uint32_t limits_;
};

}  // namespace fusedconv::filtered
