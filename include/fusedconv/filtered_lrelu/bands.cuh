// A filter as a banded matrix for mma.sync, from compute capability 8.0 on.
//
// In every fragment, a register holds two neighbours in row lane / 4 of an 8x8 block. A product's
// rounded sums can therefore be either operand of the next product, without leaving their thread.
#pragma once

#include "fusedconv/warp_mma.cuh"

namespace fusedconv::filtered {

using Left = warp_mma::Matrices<4>;   // 16 x 16: rows 0-7 and 8-15 of columns 0-7, then of 8-15.
using Right = warp_mma::Matrices<2>;  // 8 columns of the product, by 16 terms of the sum.
using warp_mma::Sums;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

template <class T>
__device__ __forceinline__ void add_product(Sums& d, const Left& a, const Right& b) {
  warp_mma::add_product<T>(d, a, b[0], b[1]);
}

// `row` is the start of the fragment's row lane % 16, in shared memory.
template <class T>
__device__ __forceinline__ Left load_left(const T* row) {
  return warp_mma::load<4>(row + lane() / 16 * 8);
}

// `row` is the start of the terms for the product's column lane % 8.
template <class T>
__device__ __forceinline__ Right load_right(const T* row) {
  return warp_mma::load<2>(row + lane() / 8 % 2 * 8);
}

// What rounding to `pair` took from the two values.
template <class T>
__device__ __forceinline__ uint32_t remainders(float first, float second, uint32_t pair) {
  const auto rounded = bit_cast<Pack<T, 2>>(pair);
  return round_pair<T>(first - static_cast<float>(rounded[0]),
                       second - static_cast<float>(rounded[1]));
}

// Limits both of a pair to a pair of limits that are not negative. A NaN stays.
template <class T>
__device__ __forceinline__ uint32_t clamp_pair(uint32_t pair, uint32_t limits) {
#if __CUDA_ARCH__ >= 860
#define FC_MIN "min.NaN.xorsign.abs"
#else
#define FC_MIN "min.NaN"
  pair = larger<T>(pair, limits ^ 0x80008000);
#endif
  if constexpr (is_same_v<T, Half>) {
    asm(FC_MIN ".f16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  } else {
    asm(FC_MIN ".bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(limits));
  }
#undef FC_MIN
  return pair;
}

// Taps as sums of two 16-bit numbers. Rounded ones would about double the result's error.
template <class Fragment>
struct Band {
  Fragment high, low;
};

template <class T>
__device__ __forceinline__ void add_product(Sums& d, const Band<Left>& band, const Right& data) {
  add_product<T>(d, band.low, data);
  add_product<T>(d, band.high, data);
}

template <class T>
__device__ __forceinline__ void add_product(Sums& d, const Left& data, const Band<Right>& band) {
  add_product<T>(d, data, band.low);
  add_product<T>(d, data, band.high);
}

// Bands in shared memory, as each lane needs them.
template <class Fragment, int Count>
struct alignas(16) BandTable {
  Fragment high[Count][kWarpSize], low[Count][kWarpSize];

  __device__ __forceinline__ Band<Fragment> operator[](int band) const {
    return {high[band][lane()], low[band][lane()]};
  }

  // tap(band, result, term) is the weight of one of 16 terms, in one of 16 or 8 results.
  template <class T, int Threads, class Tap>
  __device__ __forceinline__ void fill(Tap&& tap) {
    constexpr int kRegisters = sizeof(Fragment) / 4, kHalves = kRegisters / 2;
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < Count * kWarpSize * kRegisters; i += Threads) {
      const int part = i % kRegisters, owner = i / kRegisters % kWarpSize;
      const int band = i / kRegisters / kWarpSize;
      const int result = owner / 4 + part % kHalves * 8, term = owner % 4 * 2 + part / kHalves * 8;
      const float first = tap(band, result, term), second = tap(band, result, term + 1);
      const uint32_t pair = round_pair<T>(first, second);
      high[band][owner][part] = pair;
      low[band][owner][part] = remainders<T>(first, second, pair);
    }
  }
};

}  // namespace fusedconv::filtered
