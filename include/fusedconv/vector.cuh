// Wide memory accesses and index division: the ground under every kernel.
#pragma once



#include "fusedconv/types.cuh"

namespace fusedconv {

constexpr int kWarpSize = 32;

// The largest power of two that divides `bytes`, up to the widest access.
constexpr size_t natural_alignment(size_t bytes) {
  return bytes % 16 == 0 ? 16 : bytes & (~bytes + 1);
}

template <class T, int N>
struct alignas(natural_alignment(sizeof(T) * N)) Pack {
  T lane[N];
  __device__ T& operator[](int i) { return lane[i]; }
  __device__ const T& operator[](int i) const { return lane[i]; }

  __device__ void operator+=(const Pack& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) lane[i] += other[i];
  }
  __device__ void operator-=(const Pack& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) lane[i] -= other[i];
  }
  __device__ void operator*=(const Pack& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) lane[i] *= other[i];
  }
};

template <class To, class From, int N>
__device__ __forceinline__ Pack<To, N> convert(const Pack<From, N>& from) {
  Pack<To, N> to;
  if constexpr (is_same_v<From, float> && sizeof(To) == 2 && N % 2 == 0) {
    // One instruction rounds two values.
#pragma unroll
    for (int i = 0; i < N; i += 2)
      reinterpret_cast<uint32_t&>(to[i]) = round_pair<To>(from[i], from[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = static_cast<To>(from[i]);
  }
  return to;
}

// The lanes [first, last) of a pack that lie inside the range being worked on.
struct Lanes {
  int first, last;
  __device__ bool contains(int i) const { return first <= i && i < last; }
};

// In place of Lanes, where a pack is known to be whole and aligned.
struct AllLanes {
  __device__ bool contains(int) const { return true; }
};

template <int N>
__device__ __forceinline__ Lanes lanes_before(int64_t index, int64_t end) {
  return {0, index + N <= end ? N : index < end ? static_cast<int>(end - index) : 0};
}

template <int N, class T>
__device__ __forceinline__ bool is_whole_pack(const T* at, Lanes lanes) {
  return lanes.first == 0 && lanes.last == N &&
         reinterpret_cast<uintptr_t>(at) % alignof(Pack<T, N>) == 0;
}

// The same bytes as machine words, which the compiler keeps packed in registers and moves whole.
template <class T, int N>
using Words =
    conditional_t<sizeof(T) * N % 4 == 0, Pack<uint32_t, (sizeof(T) * N + 3) / 4>, Pack<T, N>>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* at) {
  return bit_cast<Pack<T, N>>(Words<T, N>(*reinterpret_cast<const Words<T, N>*>(at)));
}

template <class T, int N>
__device__ __forceinline__ void store_pack(T* at, const Pack<T, N>& pack) {
  *reinterpret_cast<Words<T, N>*>(at) = bit_cast<Words<T, N>>(pack);
}

// One wide access where alignment and bounds allow, else lane by lane. Missing lanes read as zero.
template <int N, class T>
__device__ __forceinline__ Words<T, N> load_words(const T* at, Lanes lanes) {
  if (is_whole_pack<N>(at, lanes)) return *reinterpret_cast<const Words<T, N>*>(at);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = lanes.contains(i) ? at[i] : T{};
  return bit_cast<Words<T, N>>(pack);
}

template <int N, class T>
__device__ __forceinline__ Words<T, N> load_words(const T* at, AllLanes) {
  return *reinterpret_cast<const Words<T, N>*>(at);
}

template <class T, int N>
__device__ __forceinline__ void store_pack(T* at, const Pack<T, N>& pack, AllLanes) {
  store_pack(at, pack);
}

template <class To, class T, int N>
__device__ __forceinline__ Pack<To, N> unpack(const Words<T, N>& words) {
  return convert<To>(bit_cast<Pack<T, N>>(words));
}

template <class T, int N>
__device__ __forceinline__ void store_pack(T* at, const Pack<T, N>& pack, Lanes lanes) {
  if (is_whole_pack<N>(at, lanes)) return store_pack(at, pack);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (lanes.contains(i)) at[i] = pack[i];
  }
}

// For a few values whose floating type is known only at run time.
template <class F>
__device__ __forceinline__ void store_as(DType dtype, void* data, int64_t index, F value) {
  if (dtype == DType::kHalf) static_cast<Half*>(data)[index] = value;
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[index] = value;
  if (dtype == DType::kFloat) static_cast<float*>(data)[index] = value;
  if (dtype == DType::kDouble) static_cast<double*>(data)[index] = value;
}

// The total arrives in lane 0.
template <class F>
__device__ __forceinline__ F warp_sum(F value) {
#pragma unroll
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2)
    value += __shfl_down_sync(~0u, value, offset);
  return value;
}

// Division by a number known at launch: a multiply and a shift while the dividend is below 2^31.
struct Divisor {
  int64_t value;
  uint32_t magic, shift;

  // For dividends and divisors that are both known to be below 2^31.
  __device__ __forceinline__ int divide_small(int n) const {
    return (__umulhi(n, magic) + static_cast<uint32_t>(n)) >> shift;
  }

  __device__ __forceinline__ int divide_small(int n, int& remainder) const {
    const int quotient = divide_small(n);
    remainder = n - quotient * static_cast<int>(value);
    return quotient;
  }

  __device__ __forceinline__ int64_t divide(int64_t n, int64_t& remainder) const {
    if ((n | value) >> 31 == 0) {
      const int quotient = divide_small(static_cast<int>(n));
      remainder = static_cast<int>(n) - quotient * static_cast<int>(value);
      return quotient;
    }
    const int64_t quotient = static_cast<uint64_t>(n) / static_cast<uint64_t>(value);
    remainder = n - quotient * value;
    return quotient;
  }
};

}  // namespace fusedconv
