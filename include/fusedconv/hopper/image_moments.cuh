// Each channel's sum and sum of squares over an image, taken from an epilogue's registers.
#pragma once

#include "fusedconv/fused_expression.cuh"

namespace fusedconv::hopper {

// One warp's. Every fourth lane has the same eight channels of a chunk, of another pixel. A tile is
// summed around its first pixel, so that a large mean does not cancel. In float64 it no longer can.
// The terms of a pair are summed as they are.
template <int Powers, bool IsPair, int Chunks>
class ImageMoments {
  static constexpr bool kSquares = Powers > 1 && !IsPair;

 public:
  static constexpr int kPowers = Powers;

  struct Chunk {
    fused::Values pivot, first = {}, second = {};
    int count = 0;

    // The whole warp calls this. A warp that has any pixel has its first.
    __device__ __forceinline__ void add(const fused::Terms& terms, bool is_first, bool counts) {
      if constexpr (Powers > 0) {
        count += counts;
#pragma unroll
        for (int i = 0; i < fused::kLanes; ++i) {
          if (is_first)
            pivot[i] = kSquares ? finite(__shfl_sync(~0u, terms.first[i], threadIdx.x % 4)) : 0;
          const float deviation = counts ? terms.first[i] - pivot[i] : 0;
          first[i] += deviation;
          second[i] += kSquares ? deviation * deviation : counts ? terms.second[i] : 0;
        }
      }
    }
  };

  // Afterwards each of the eight lanes has the totals of one channel.
  __device__ __forceinline__ void add(int chunk, Chunk tile) {
    if constexpr (Powers > 0) {
#pragma unroll
      for (int half = fused::kLanes / 2; half > 0; half /= 2) {
        const bool is_upper = channel() & half;
        const auto fold = [&](fused::Values& sums, int i) {
          const float given = is_upper ? sums[i] : sums[i + half];
          sums[i] = (is_upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(~0u, given, 4 * half);
        };
#pragma unroll
        for (int i = 0; i < half; ++i) {
          fold(tile.first, i);
          if constexpr (Powers > 1) fold(tile.second, i);
          tile.pivot[i] = is_upper ? tile.pivot[i + half] : tile.pivot[i];
        }
        if constexpr (Powers > 1) tile.count += __shfl_xor_sync(~0u, tile.count, 4 * half);
      }
      const double pivot = tile.pivot[0], total = tile.first[0] + tile.count * pivot;
      first_[chunk] += total;
      second_[chunk] += tile.second[0] + (kSquares ? pivot * (tile.first[0] + total) : 0);
    }
  }

  // Writes what has been summed, and starts anew.
  __device__ __forceinline__ void flush(int chunk, double* to, int64_t second_at, bool has_channels,
                                        fused::Channels channels) {
    const int mine = channels.first + channel();
    if (has_channels && mine < channels.end) {
      to[mine] = first_[chunk];
      if constexpr (Powers > 1) to[second_at + mine] = second_[chunk];
    }
    first_[chunk] = second_[chunk] = 0;
  }

 private:
  static __device__ int channel() { return threadIdx.x % kWarpSize / 4; }
  static __device__ float finite(float value) { return fabsf(value) <= 3e38f ? value : 0; }

  double first_[Chunks] = {}, second_[Chunks] = {};
};

}  // namespace fusedconv::hopper
