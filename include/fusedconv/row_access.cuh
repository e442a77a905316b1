// Wide, coalesced accesses to image rows that may start at any element.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv {

constexpr int kGranule = 4;  // Elements in one aligned access.

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// N consecutive elements, fetched as the aligned granules around them. Those reach up to
// kGranule - 1 elements before the first and kSpan after it, which the caller must be able to read.
template <class T, int N>
class Window {
 public:
  static constexpr int kSpan = (N + 2 * (kGranule - 1)) / kGranule * kGranule;

  __device__ __forceinline__ void load(const T* first) {
    shift_ = reinterpret_cast<uintptr_t>(first) / sizeof(T) % kGranule;
    const auto* granules = reinterpret_cast<const Granule*>(first - shift_);
#pragma unroll
    for (int g = 0; g < kSpan / kGranule; ++g) {
      const Granule granule = __ldg(granules + g);
      memcpy(words_ + g * kGranuleWords, &granule, sizeof(granule));
    }
  }

  __device__ __forceinline__ Pack<float, N> values() const {
    constexpr int kNeeded = (N * sizeof(T) + 3) / 4;
    constexpr int kTwoElements = kGranuleWords / 2;
    uint32_t coarse[kNeeded + 1];
#pragma unroll
    for (int i = 0; i <= kNeeded; ++i) {
      coarse[i] =
          shift_ & 2 ? words_[min(i + kTwoElements, kWords - 1)] : words_[min(i, kWords - 1)];
    }
    Pack<float, N> values;
#pragma unroll
    for (int i = 0; i < kNeeded; ++i) {
      if constexpr (sizeof(T) == 4) {
        values[i] = __uint_as_float(shift_ & 1 ? coarse[i + 1] : coarse[i]);
      } else {
        const auto pair =
            bit_cast<Pack<T, 2>>(__funnelshift_r(coarse[i], coarse[i + 1], shift_ * 16));
        values[2 * i] = pair[0];
        if (2 * i + 1 < N) values[2 * i + 1] = pair[1];
      }
    }
    return values;
  }

 private:
  using Granule = conditional_t<sizeof(T) == 2, uint2, uint4>;
  static constexpr int kGranuleWords = sizeof(Granule) / 4;
  static constexpr int kWords = kSpan / kGranule * kGranuleWords;

  uint32_t words_[kWords];
  unsigned shift_;
};

// Stores a run of N elements from every thread of a warp. They are dealt out again so that
// neighbouring threads write neighbouring addresses: otherwise each store would fill a fraction of
// many sectors, and L2 would be the limit.
template <class T, int N>
class WarpStore {
 public:
  // Every thread of the warp must call one of these three.

  // With Width above 1, `first` and `lanes` are multiples of it.
  template <int Width>
  __device__ __forceinline__ void store(T* first, const Pack<T, N>& values, Lanes lanes) {
    runs_[lane()] = {first, lanes};
    stage(lane(), values);
    deal<Width>(kWarpSize);
  }

  // For whole runs that lie end to end and start at multiples of kWidest.
  __device__ __forceinline__ void store_adjacent(T* first, const Pack<T, N>& values) {
    stage(lane(), values);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpSize * N; i += kWarpSize * kWidest) {
      const int at = i + lane() * kWidest;
      store_pack(first - lane() * N + at, load_pack<kWidest>(elements_ + at));
    }
    __syncwarp();
  }

  // For runs of 16 bytes at any address. Where two lie end to end, the first one's thread writes
  // the aligned 16 bytes across their seam. Only what that leaves over is dealt out.
  __device__ __forceinline__ void store_shifted(T* first, const Pack<T, N>& values, Lanes lanes,
                                                unsigned adjacent) {
    const unsigned whole = __ballot_sync(~0u, lanes.last - lanes.first == N);
    const unsigned seams = adjacent & whole & whole >> 1;
    const unsigned bytes = -reinterpret_cast<uintptr_t>(first) % 16;
    const int head = bytes / sizeof(T);

    const auto own = bit_cast<Pack<uint32_t, 4>>(values);
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = i < 4 ? own[i] : __shfl_down_sync(~0u, own[i - 4], 1);
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; sizeof(T) == 2 && i < 4; ++i)
      words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
    if (seams >> lane() & 1) {
      *reinterpret_cast<uint4*>(first + head) = {words[0], words[1], words[2], words[3]};
      lanes.last = head;
    }
    if (seams << 1 >> lane() & 1) lanes.first = head;

    const unsigned unfinished = __ballot_sync(~0u, lanes.first < lanes.last);
    if (lanes.first < lanes.last) {
      const int slot = __popc(unfinished & ((1u << lane()) - 1));
      runs_[slot] = {first, lanes};
      stage(slot, values);
    }
    deal<1>(__popc(unfinished));
  }

  static constexpr int kWidest = N % 4 == 0 ? 4 : N % 2 == 0 ? 2 : 1;

 private:
  struct alignas(16) Run {
    T* first;
    Lanes lanes;
  };

  static __device__ unsigned lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ void stage(int slot, const Pack<T, N>& values) {
#pragma unroll
    for (int i = 0; i < N; i += kWidest) {
      Pack<T, kWidest> part;
#pragma unroll
      for (int j = 0; j < kWidest; ++j) part[j] = values[i + j];
      store_pack(elements_ + slot * N + i, part);
    }
  }

  template <int Width>
  __device__ __forceinline__ void deal(unsigned runs) {
    __syncwarp();
#pragma unroll 1
    for (unsigned i = lane() * Width; i < runs * N; i += kWarpSize * Width) {
      const Run run = runs_[i / N];
      if (run.lanes.contains(i % N)) store_pack(run.first + i % N, load_pack<Width>(elements_ + i));
    }
    __syncwarp();
  }

  Run runs_[kWarpSize];
  alignas(16) T elements_[kWarpSize * N];
};

}  // namespace fusedconv
