// Each channel's sum and sum of squares, taken from result tiles while they lie in shared memory.
#pragma once

#include "fusedconv/hopper/copies.cuh"

namespace fusedconv::hopper {

// One warp's. A lane has two of every 64 channels, and sums around the first value that it sees of
// each, so that a large mean does not cancel. In float64 it no longer can.
template <class T, int Channels, int Rows>
class Moments {
 public:
  static constexpr int kSharedBytes = 2 * Channels * sizeof(double);

  // The first `rows` of a swizzled tile of 64 channels. Calls go through all the channels in turn.
  __device__ __forceinline__ void add(int channel, uint32_t tile, int rows) {
    if (rows <= 0) return;
    const int lane = threadIdx.x % kWarpSize;
    const auto read = [&](int row) {
      return convert<float>(
          load_pack<2>(shared_pointer<T>(swizzled(tile, row, lane / 4) + lane % 4 * 4)));
    };
    Sums& own = sums_[channel / kDepth];
    if (count_ == 0) own.pivot = read(0);
    const auto add_row = [&](int row) {
      Pair value = read(row);
      value -= own.pivot;
      own.first += value;
      value *= value;
      own.second += value;
    };
    if (rows == Rows) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) add_row(row);
    } else {
#pragma unroll 1
      for (int row = 0; row < rows; ++row) add_row(row);
    }
    if (channel + kDepth == Channels) count_ += rows;
  }

  // The block's first warps call this together, each with kSharedBytes of its own from `shared` on.
  template <int Warps>
  __device__ __forceinline__ void store(uint32_t shared, int bytes_per_warp, double* to,
                                        int64_t second_at) const {
    const auto of_warp = [&](int warp) {
      return shared_pointer<double>(shared + warp * bytes_per_warp);
    };
    __syncwarp();
    double* mine = of_warp(threadIdx.x / kWarpSize) + threadIdx.x % kWarpSize * 2;
#pragma unroll
    for (int c = 0; c < Channels; c += kDepth) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Sums& own = sums_[c / kDepth];
        const double pivot = own.pivot[i], total = own.first[i] + count_ * pivot;
        mine[c + i] = total;
        mine[Channels + c + i] = own.second[i] + pivot * (own.first[i] + total);
      }
    }
    asm volatile("bar.sync 1, %0;" ::"n"(Warps * kWarpSize) : "memory");
    for (int i = threadIdx.x; i < 2 * Channels; i += Warps * kWarpSize) {
      double total = 0;
#pragma unroll
      for (int warp = 0; warp < Warps; ++warp) total += of_warp(warp)[i];
      to[i / Channels * second_at + i % Channels] = total;
    }
  }

 private:
  using Pair = Pack<float, 2>;
  struct Sums {
    Pair pivot, first, second;
  };

  Sums sums_[Channels / kDepth] = {};
  int count_ = 0;
};

}  // namespace fusedconv::hopper
