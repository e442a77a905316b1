// What the emitter's formulas call, beyond CUDA's own mathematical functions.
#pragma once

namespace fusedconv {

// A rough one is good to about six digits, which is plenty for a result of 16 bits.
template <bool Rough, class F>
__device__ __forceinline__ F logistic(F x) {
  if constexpr (Rough) return __fdividef(1, 1 + __expf(-x));
  return 1 / (1 + exp(-x));
}

// A NaN wins, as in PyTorch.
template <class F>
__device__ __forceinline__ F maximum(F a, F b) {
  return a > b || a != a ? a : b;
}
template <class F>
__device__ __forceinline__ F minimum(F a, F b) {
  return a < b || a != a ? a : b;
}

template <class F>
__device__ __forceinline__ F square(F x) {
  return x * x;
}

// The tanh that stands in for erf(x / sqrt(2)) in the approximate GELU.
template <class F>
__device__ __forceinline__ F gelu_curve(F x) {
  return tanh(F(0.7978845608028654) * (x + F(0.044715) * x * x * x));
}

}  // namespace fusedconv
