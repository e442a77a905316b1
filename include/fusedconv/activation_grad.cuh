// The backward passes of bias_act and of a convolution's epilogue. Each reads dy and what the
// forward pass saved, writes dx, and sums the bias's gradient on the way.
#pragma once

#include "fusedconv/activation.cuh"
#include "fusedconv/channel_pass.cuh"

namespace fusedconv {

// dx = dy * activation'(x + bias). dx may be dy.
template <class T, class Act>
struct ActivationGrad {
  static constexpr bool kSmooth = Act::kSmooth;
  static constexpr int N = kLanes<T>, kSums = 1, kInFlight = kSmooth ? 2 : 4;
  struct Loaded {
    Words<T, N> dy, x;
    unsigned slopes;
  };

  const void* dy;
  const void* saved;  // The epilogue's slopes, its x if the activation is smooth, or null if linear.
  Operand bias;
  void* dx;
  Act activation;
  ChannelIndex channels;

  __device__ __forceinline__ Values<T> constants(int64_t at) const {
    return kSmooth && bias.data ? channels.load<T>(bias, at) : Values<T>{};
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    if constexpr (kSmooth) return {load_raw<T>(dy, at, lanes), load_raw<T>(saved, at, lanes), 0};
    return {
        load_raw<T>(dy, at, lanes), {}, load_slopes<T>(saved, at, Act::kLeaks, lanes)};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Values<T>& biases, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = to_values<T>(in.dy);
    if constexpr (kSmooth) {
      Values<T> z = to_values<T>(in.x);
      z += biases;
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] = activation.from_input(g[i], z[i]);
    } else {
      g = activation.from_slopes(g, in.slopes);
    }
    store_values<T>(dx, at, g, lanes);
    terms[0] = g;
  }
};

// With g = dy * relu'(y) * mask: dresidual = g and dconv = g * scale. All but dy are optional, and
// either result may be dy.
template <class T>
struct EpilogueGrad {
  static constexpr int N = kLanes<T>, kSums = 1, kInFlight = 2;
  struct Loaded {
    Words<T, N> dy, y;
  };

  const void *dy, *y;
  Operand mask, scale;
  void *dconv, *dresidual;
  ChannelIndex channels;

  __device__ __forceinline__ Values<T> constants(int64_t at) const {
    return scale.data ? channels.load<T>(scale, at) : Values<T>{};
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    return {load_raw<T>(dy, at, lanes), y ? load_raw<T>(y, at, lanes) : Words<T, N>{}};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Values<T>& scales, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = to_values<T>(in.dy);
    if (y) apply_gate(g, to_values<T>(in.y));
    if (mask.data) g *= load_operand<T>(mask, at, lanes);
    terms[0] = g;
    store_values<T>(dresidual, at, g, lanes);
    if (scale.data) g *= scales;
    store_values<T>(dconv, at, g, lanes);
  }
};

struct StoreTotal {
  void* data;
  DType dtype;

  __device__ void operator()(int64_t channel, const double* total) const {
    store_as(dtype, data, channel, *total);
  }
};

}  // namespace fusedconv
