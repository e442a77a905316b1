// What the emitter's formulas call, beyond CUDA's own mathematical functions.
#pragma once

namespace fusedconv {

// A rough one is good to about six digits, which is plenty for a result of 16 bits.
template <bool Rough, class F>
__device__ __forceinline__ F logistic(F x) {
  if constexpr (Rough) {
    // Without care for denormals, these take half the instructions of CUDA's own.
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.4426950408889634f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));
    return x;
  } else {
    return 1 / (1 + exp(-x));
  }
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

#if __CUDA_ARCH__ >= 800
template <>
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <>
__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class F>
__device__ __forceinline__ F square(F x) {
  return x * x;
}

// Never contracted with an addition, so that a backward pass can repeat a forward value exactly.
template <class F>
__device__ __forceinline__ F rounded_product(F a, F b) {
  return sizeof(F) == 4 ? __fmul_rn(a, b) : F(__dmul_rn(a, b));
}

// Every double that is narrowed must pass through this. For compute capability 9.0, ptxas (12.9,
// 13.0, 13.3) can drop a conversion whose source differs from an earlier one's only in its upper
// word, as 0 and 1 do. Adding minus zero changes no value, but writes both words.
template <class F>
__device__ __forceinline__ F rewritten(F x) {
  if constexpr (sizeof(F) == 8) asm("add.rn.f64 %0, %1, 0d8000000000000000;" : "=d"(x) : "d"(x));
  return x;
}

// The normal distribution's function. The rough one is a fit of the lower tail's logarithm, which
// falls without end, and is off by at most 1.2e-6.
template <bool Rough, class F>
__device__ __forceinline__ F normal_cdf(F x) {
  if constexpr (Rough) {
    const float t = fabsf(x);
    float tail = (-1.1857437e-6f * t + 5.1107469e-5f) * t - 8.6486526e-4f;
    tail = (((tail * t + 8.3065629e-3f) * t - 0.053645477f) * t - 0.45869982f) * t - 1.1511816f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(tail * t - 1));
    return x > 0 ? 1 - tail : tail;
  } else {
    return F(0.5) * (1 + erf(x * F(0.7071067811865476)));
  }
}

// What stands in for the normal distribution in the approximate GELU: (1 + tanh(...)) / 2.
template <bool Rough, class F>
__device__ __forceinline__ F gelu_gate(F x) {
  return logistic<Rough>(F(1.5957691216057308) * (x + F(0.044715) * x * x * x));
}

}  // namespace fusedconv
