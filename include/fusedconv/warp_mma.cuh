// A single warp's matrix products, which GPUs before and after Hopper have too.
//
// Of each 8 x 8 matrix, lane i holds row i / 4 and the two columns from i % 4 * 2 on. A right
// operand is held transposed. The sums are two such matrices, the upper one first.
#pragma once

#include "fusedconv/vector.cuh"

namespace fusedconv::warp_mma {

template <int Count>
using Matrices = Pack<uint32_t, Count>;
using Sums = Pack<float, 4>;

template <class T>
constexpr bool kTakes = __CUDA_ARCH__ >= 800 || is_same_v<T, Half>;

// Lane i names row i % 8 of matrix i / 8, which is 16 aligned bytes of shared memory.
template <int Count>
__device__ __forceinline__ Matrices<Count> load(const void* row) {
  const uint32_t at = __cvta_generic_to_shared(row);
  Matrices<Count> m;
  if constexpr (Count == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(at)
                 : "memory");
  } else {
    static_assert(Count == 2);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(at)
                 : "memory");
  }
  return m;
}

// The same, but each matrix is transposed.
template <int Count>
__device__ __forceinline__ Matrices<Count> load_transposed(const void* row) {
  const uint32_t at = __cvta_generic_to_shared(row);
  Matrices<Count> m;
  if constexpr (Count == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(at)
                 : "memory");
  } else {
    static_assert(Count == 2);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(at)
                 : "memory");
  }
  return m;
}

#define FC_WARP_MMA(shape, type, operands, ...)                             \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 "                                                      \
               "{%0,%1,%2,%3}, " operands ", {%0,%1,%2,%3};"                \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : __VA_ARGS__)

// Adds 16 x 8 times 8 x 8.
template <class T>
__device__ __forceinline__ void add_product(Sums& sums, Matrices<2> left, uint32_t right) {
  if constexpr (is_same_v<T, Half>) {
    FC_WARP_MMA("m16n8k8", "f16", "{%4,%5}, {%6}", "r"(left[0]), "r"(left[1]), "r"(right));
  } else {
    FC_WARP_MMA("m16n8k8", "bf16", "{%4,%5}, {%6}", "r"(left[0]), "r"(left[1]), "r"(right));
  }
}

// Adds two of those: the first two left matrices times `right`, and the others times `next`.
template <class T>
__device__ __forceinline__ void add_product(Sums& sums, Matrices<4> left, uint32_t right,
                                            uint32_t next) {
  if constexpr (__CUDA_ARCH__ < 800) {
    add_product<T>(sums, {{left[0], left[1]}}, right);
    add_product<T>(sums, {{left[2], left[3]}}, next);
  } else if constexpr (is_same_v<T, Half>) {
    FC_WARP_MMA("m16n8k16", "f16", "{%4,%5,%6,%7}, {%8,%9}", "r"(left[0]), "r"(left[1]),
                "r"(left[2]), "r"(left[3]), "r"(right), "r"(next));
  } else {
    FC_WARP_MMA("m16n8k16", "bf16", "{%4,%5,%6,%7}, {%8,%9}", "r"(left[0]), "r"(left[1]),
                "r"(left[2]), "r"(left[3]), "r"(right), "r"(next));
  }
}

#undef FC_WARP_MMA

}  // namespace fusedconv::warp_mma
