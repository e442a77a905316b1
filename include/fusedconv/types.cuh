// Numbers and a few traits. NVRTC compiles these files with no other header, not even CUDA's own,
// so that they need nothing installed and compile quickly.
#pragma once

namespace fusedconv {

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <bool, class Then, class>
struct Conditional {
  using Type = Then;
};
template <class Then, class Else>
struct Conditional<false, Then, Else> {
  using Type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename Conditional<Condition, Then, Else>::Type;

template <class... Types>
struct List {
  static constexpr int kCount = sizeof...(Types);

  // Calls visit(Type{}, its position).
  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit&& visit) {
    [[maybe_unused]] int position = 0;
    (visit(Types{}, position++), ...);
  }
};

struct Half {
  uint16_t bits;

  Half() = default;
  __device__ __forceinline__ Half(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  __device__ __forceinline__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  __device__ __forceinline__ BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ __forceinline__ operator float() const {
    float value;
#if __CUDA_ARCH__ >= 900
    asm("cvt.f32.bf16 %0, %1;" : "=f"(value) : "h"(bits));
#else
    asm("mov.b32 %0, {0, %1};" : "=f"(value) : "h"(bits));
#endif
    return value;
  }
};

// Two values as a pair of the 16-bit type T.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
#else
  return T(first).bits | uint32_t{T(second).bits} << 16;
#endif
}

// Of two such pairs, from compute capability 8.0 on. A NaN wins, as in PyTorch.
template <class T>
__device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  }
  return pair;
}

// The type that arithmetic on T is done in.
template <class T>
using Acc = conditional_t<is_same_v<T, double>, double, float>;

// For a few values whose type is known only at run time. Numbered as Python's DTYPE_CODES.
enum class DType : int { kHalf, kBFloat16, kFloat, kDouble, kInt8 };

template <class T>
constexpr DType kDTypeOf = is_same_v<T, Half>       ? DType::kHalf
                           : is_same_v<T, BFloat16> ? DType::kBFloat16
                           : is_same_v<T, float>    ? DType::kFloat
                                                    : DType::kDouble;

// A parameter in both precisions, so that no thread has to convert it.
struct Number {
  double wide;
  float narrow;

  template <class F>
  __device__ __forceinline__ F as() const {
    if constexpr (is_same_v<F, double>) return wide;
    return narrow;
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fusedconv
