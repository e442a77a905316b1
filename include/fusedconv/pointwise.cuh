// Any expression of the emitter as one pass over its results, in their order in memory. A block
// takes 512 consecutive packs and a thread two of them. It reads all its operands before it writes,
// so a result may overwrite an operand that lies as it does. Each tensor moves once, and a
// broadcast one comes from the caches.
#pragma once

#include "fusedconv/formulas.cuh"
#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv::pointwise {

constexpr int kThreads = 256, kPacksPerThread = 2;

// Where the lanes of a pack lie in an operand.
enum class Access {
  kDense,     // As in the results, and aligned.
  kRow,       // Side by side, and aligned.
  kRepeated,  // All in one place.
  kStrided,   // Along the innermost dimension, at any stride.
  kScattered  // Anywhere: the pack may straddle rows.
};

template <class T, Access How = Access::kDense>
struct Tensor {
  using Type = T;
  static constexpr Access kAccess = How;
};

// Dimensions go from the innermost outwards.
template <int Rank, int Operands, int Results, int Numbers>
struct Params {
  const void* operands[Operands];
  void* results[Results];
  int64_t count, strides[Operands + Results][Rank];
  Divisor sizes[Rank];
  Number numbers[Numbers];

  template <class Index>
  __device__ __forceinline__ Index offset(int operand, Index index) const {
    Index total = 0;
#pragma unroll
    for (int d = 0; d < Rank - 1; ++d) {
      Index place;
      if constexpr (sizeof(Index) == 4) {
        index = sizes[d].divide_small(index, place);
      } else {
        index = sizes[d].divide(index, place);
      }
      total += place * Index(strides[operand][d]);
    }
    return total + index * Index(strides[operand][Rank - 1]);
  }
};

template <class F, int N, class T, Access How, class P, class Index, class L>
__device__ __forceinline__ Pack<F, N> load(Tensor<T, How>, const P& p, int operand, Index index,
                                           L lanes) {
  const T* data = static_cast<const T*>(p.operands[operand]);
  if constexpr (How == Access::kDense) return unpack<F, T, N>(load_words<N>(data + index, lanes));
  const T* first = data + p.offset(operand, index);
  if constexpr (How == Access::kRow) return unpack<F, T, N>(load_words<N>(first, lanes));
  Pack<F, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* at = How == Access::kRepeated  ? first
                  : How == Access::kStrided ? first + i * Index(p.strides[operand][0])
                                            : data + p.offset(operand, index + i);
    values[i] = lanes.contains(i) ? static_cast<F>(*at) : 0;
  }
  return values;
}

// A result of one byte is a truth value.
template <class T, class F, int N>
__device__ __forceinline__ Pack<T, N> as_result(Pack<F, N> values) {
  if constexpr (sizeof(T) == 1) {
    Pack<T, N> truths;
#pragma unroll
    for (int i = 0; i < N; ++i) truths[i] = values[i] != 0;
    return truths;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = sizeof(T) < sizeof(F) ? rewritten(values[i]) : values[i];
    return convert<T>(values);
  }
}

template <class Function, class F, int N, class Operands, class Results, int Packs, class P,
          class Index, class L>
__device__ __forceinline__ void evaluate(const P& p, Index first, L lanes) {
  constexpr int kNumbers = sizeof(p.numbers) / sizeof(Number);
  Pack<F, N> in[Packs][Operands::kCount];
#pragma unroll
  for (int u = 0; u < Packs; ++u) {
    Operands::for_each([&](auto tensor, int k) {
      in[u][k] = load<F, N>(tensor, p, k, first + u * kThreads * N, lanes);
    });
  }
  F numbers[kNumbers];
#pragma unroll
  for (int k = 0; k < kNumbers; ++k) numbers[k] = p.numbers[k].template as<F>();
#pragma unroll
  for (int u = 0; u < Packs; ++u) {
    Pack<F, N> out[Results::kCount];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      F x[Operands::kCount], y[Results::kCount];
#pragma unroll
      for (int k = 0; k < Operands::kCount; ++k) x[k] = in[u][k][i];
      Function::apply(x, numbers, y);
#pragma unroll
      for (int k = 0; k < Results::kCount; ++k) out[k][i] = y[k];
    }
    Results::for_each([&](auto tensor, int k) {
      using T = typename decltype(tensor)::Type;
      Index at = first + u * kThreads * N;
      if constexpr (tensor.kAccess == Access::kRow) at = p.offset(Operands::kCount + k, at);
      store_pack(static_cast<T*>(p.results[k]) + at, as_result<T>(out[k]), lanes);
    });
  }
}

// F is the type of the arithmetic, and N the lanes of a pack. A result is kDense or kRow.
template <class Function, class F, int N, class Index, class Operands, class Results, int Rank,
          int Numbers>
__global__ void __launch_bounds__(kThreads) pointwise_kernel(
    const __grid_constant__ Params<Rank, Operands::kCount, Results::kCount, Numbers> p) {
  constexpr int kPerBlock = kThreads * kPacksPerThread * N;
  const Index start = Index(blockIdx.x) * kPerBlock, count = p.count;
  const Index first = start + Index(threadIdx.x) * N;
  await_earlier_kernels();
  if (start + kPerBlock <= count)
    return evaluate<Function, F, N, Operands, Results, kPacksPerThread>(p, first, AllLanes{});
#pragma unroll 1
  for (Index index = first; index < count; index += kThreads * N)
    evaluate<Function, F, N, Operands, Results, 1>(p, index, lanes_before<N>(index, count));
}

}  // namespace fusedconv::pointwise
