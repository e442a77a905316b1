// clamp(gain * act(x)) and its derivative, around the two functions that the emitter writes for act.
#pragma once

#include "fusedconv/formulas.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv {

// All but the last are piecewise linear. The slopes of a pack of N then say what the backward pass
// does with each element's gradient: bit i blocks it, and bit N + i multiplies it by alpha.
enum class Curve { kRelu, kLeaky, kOtherPieces, kSmooth };

// Value takes x, and Gradient takes dy and x. Their one number is alpha.
template <class Value, class Gradient, Curve C>
struct Activation {
  static constexpr bool kSmooth = C == Curve::kSmooth, kLeaks = C == Curve::kLeaky,
                        kIsRelu = C == Curve::kRelu;

  Number alpha, gain, limit, largest_passing;
  bool clamped;

  // Before the clamp.
  template <class F>
  __device__ __forceinline__ F value(F x) const {
    const F number = alpha.as<F>();
    F y;
    Value::apply(&x, &number, &y);
    return y * gain.as<F>();
  }

  // Written with a comparison because min and max would swallow a NaN.
  template <class F>
  __device__ __forceinline__ F clamp(F y) const {
    return fabs(y) > limit.as<F>() ? copysign(limit.as<F>(), y) : y;
  }

  template <class F>
  __device__ __forceinline__ bool clamp_blocks(F y) const {
    return !(fabs(y) <= largest_passing.as<F>());
  }

  template <int N, class F>
  __device__ __forceinline__ unsigned slope(F x) const {
    if constexpr (kLeaks) return x > 0 ? 0 : 1 << N;
    return gradient(F(1), x) == 0;
  }

  template <class F, int N>
  __device__ __forceinline__ Pack<F, N> from_slopes(Pack<F, N> dy, unsigned slopes) const {
    const F passing = gain.as<F>(), leaking = passing * alpha.as<F>();
#pragma unroll
    for (int i = 0; i < N; ++i)
      dy[i] = slopes & 1 << i ? 0 : dy[i] * (kLeaks && slopes & 1 << (N + i) ? leaking : passing);
    return dy;
  }

  template <class F>
  __device__ __forceinline__ F from_input(F dy, F x) const {
    return gradient(clamped && clamp_blocks(value(x)) ? 0 : dy * gain.as<F>(), x);
  }

 private:
  template <class F>
  __device__ __forceinline__ F gradient(F dy, F x) const {
    const F inputs[] = {dy, x}, number = alpha.as<F>();
    F dx;
    Gradient::apply(inputs, &number, &dx);
    return dx;
  }
};

}  // namespace fusedconv
