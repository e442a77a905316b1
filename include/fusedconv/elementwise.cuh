// Reading the operands of an elementwise kernel that walks a dense tensor in memory order.
#pragma once

#include "fusedconv/formulas.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv {

// A dense tensor seen as (outer, channels, inner), whatever its rank and layout.
struct Extent {
  int64_t count, channels, inner;
};

// An optional input with the main tensor's type, the type that sums are taken in, or kInt8.
struct Operand {
  const void* data;
  DType dtype;
};

// Elements a thread handles at once: 16 bytes, but at least the four whose slopes fill a byte.
template <class T>
constexpr int kLanes = sizeof(T) == 2 ? 8 : 4;

template <class T>
using Values = Pack<Acc<T>, kLanes<T>>;

template <class T, class Stored, class L>
__device__ __forceinline__ Values<T> load_values(const void* data, int64_t index, L lanes) {
  constexpr int N = kLanes<T>;
  return unpack<Acc<T>, Stored, N>(load_words<N>(static_cast<const Stored*>(data) + index, lanes));
}

template <class T, class L>
__device__ __forceinline__ Values<T> load_operand(Operand operand, int64_t index, L lanes) {
  if (operand.dtype == kDTypeOf<T>) return load_values<T, T>(operand.data, index, lanes);
  if (operand.dtype == DType::kInt8) return load_values<T, int8_t>(operand.data, index, lanes);
  return load_values<T, Acc<T>>(operand.data, index, lanes);
}

template <class T, class L>
__device__ __forceinline__ Words<T, kLanes<T>> load_raw(const void* data, int64_t index, L lanes) {
  return load_words<kLanes<T>>(static_cast<const T*>(data) + index, lanes);
}

template <class T>
__device__ __forceinline__ Values<T> to_values(const Words<T, kLanes<T>>& raw) {
  return unpack<Acc<T>, T, kLanes<T>>(raw);
}

// Does nothing if `data` is null.
template <class T, class L>
__device__ __forceinline__ void store_values(void* data, int64_t index, const Values<T>& values,
                                             L lanes) {
  if (data) store_pack(static_cast<T*>(data) + index, convert<T>(values), lanes);
}

// A pack's slopes take one byte, or two for eight elements that may leak.
template <class T, class Index>
__device__ __forceinline__ void store_slopes(void* slopes, Index index, bool leaks, unsigned bits) {
  const auto pack =
      static_cast<conditional_t<sizeof(Index) == 4, uint32_t, uint64_t>>(index) / kLanes<T>;
  if (kLanes<T> == 8 && leaks) {
    static_cast<uint16_t*>(slopes)[pack] = bits;
  } else {
    static_cast<uint8_t*>(slopes)[pack] = bits;
  }
}

// Null slopes let every gradient pass.
template <class T, class L>
__device__ __forceinline__ unsigned load_slopes(const void* slopes, int64_t index, bool leaks,
                                                L lanes) {
  if (!slopes) return 0;
  if constexpr (is_same_v<L, Lanes>) {
    if (lanes.last == 0) return 0;
  }
  const auto pack = static_cast<uint64_t>(index) / kLanes<T>;
  if (kLanes<T> == 8 && leaks) return static_cast<const uint16_t*>(slopes)[pack];
  return static_cast<const uint8_t*>(slopes)[pack];
}

template <class F, int N>
__device__ __forceinline__ Pack<F, N> rounded_product(Pack<F, N> x, const Pack<F, N>& factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = rounded_product(x[i], factor[i]);
  return x;
}

// A ReLU's gradient, given its input or its output.
template <class F, int N>
__device__ __forceinline__ void apply_gate(Pack<F, N>& values, const Pack<F, N>& gate) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = gate[i] <= 0 ? 0 : values[i];
}

// Finds the per-channel value for each lane of a pack, which may straddle channels.
struct ChannelIndex {
  Divisor inner, channels;

  template <class T>
  __device__ __forceinline__ Values<T> load(Operand operand, int64_t index) const {
    if (sizeof(T) == 2 && operand.dtype == kDTypeOf<T>) return gather<T, T>(operand.data, index);
    return gather<T, Acc<T>>(operand.data, index);
  }

  // Each lane's channel of `x` at one position, which is given by its element in channel 0.
  template <class T>
  __device__ __forceinline__ Values<T> sample(const T* x, int64_t index) const {
    if (inner.value == 1) return gather<T, T>(x, index);
    Values<T> values;
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      int64_t position, channel;
      channels.divide(inner.divide(index + i, position), channel);
      values[i] = static_cast<Acc<T>>(x[channel * inner.value]);
    }
    return values;
  }

  // As load(), in a fraction of the instructions. The tensor must have fewer than 2^31 elements,
  // and every pack must lie in one channel, or in an aligned run of whole ones.
  template <class T>
  __device__ __forceinline__ Values<T> load_regular(Operand operand, int index) const {
    const int run = inner.divide_small(index);
    const int channel = run - channels.divide_small(run) * static_cast<int>(channels.value);
    const auto read = [&](const auto* table) {
      if (inner.value == 1) return convert<Acc<T>>(load_pack<kLanes<T>>(table + channel));
      return repeat<T>(table[channel]);
    };
    if (sizeof(T) == 2 && operand.dtype == kDTypeOf<T>)
      return read(static_cast<const T*>(operand.data));
    return read(static_cast<const Acc<T>*>(operand.data));
  }

 private:
  template <class T>
  static __device__ __forceinline__ Values<T> repeat(Acc<T> value) {
    Values<T> values;
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) values[i] = value;
    return values;
  }

  template <class T, class Stored>
  __device__ __forceinline__ Values<T> gather(const void* data, int64_t index) const {
    constexpr int N = kLanes<T>;
    const auto* table = static_cast<const Stored*>(data);
    int64_t position, channel;
    channels.divide(inner.divide(index, position), channel);
    Values<T> values;
    if (position + N <= inner.value) {
      values = repeat<T>(table[channel]);
    } else if (inner.value == 1 && channel + N <= channels.value) {
      values = load_values<T, Stored>(data, channel, Lanes{0, N});
    } else {
      // Counts down to the next channel and to the wrap, in 32 bits: both are within the pack.
      int run = static_cast<int>(inner.value - position);
      const int next_run = static_cast<int>(min(inner.value, int64_t{N}));
      int left = static_cast<int>(min(channels.value - channel, int64_t{N}));
      const int all = static_cast<int>(min(channels.value, int64_t{N}));
      const Stored* at = table + channel;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        values[i] = static_cast<Acc<T>>(*at);
        if (--run == 0) {
          run = next_run;
          ++at;
          if (--left == 0) {
            left = all;
            at = table;
          }
        }
      }
    }
    return values;
  }
};

}  // namespace fusedconv
