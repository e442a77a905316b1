// Casts, reorders and scales several weights in one launch. A warp writes 256 neighbouring values
// of one filter, and gathers them through L1. Weights are small, so instructions are the limit.

#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv {

constexpr int kWarps = 4, kPerThread = 8, kSegment = kWarpSize * kPerThread;
constexpr int kMostCopies = 16;  // A power of two.

// Copies a (filters, channels, rows, columns) weight between dtypes up to float32 and any strides,
// and folds a batch norm into it: each filter is multiplied by gamma / sqrt(variance + eps).
struct WeightCopy {
  int64_t filters, from_strides[4], to_strides[4];
  const void* source;
  void* to;
  const float *gamma, *beta, *mean, *variance;  // Each is optional.
  void* shift;  // Optional, and with `mean`: beta - mean * that factor, in the result's dtype.
  float eps;
};

struct Job {
  WeightCopy copy;  // With a filter's dimensions in the result's order.
  Divisor groups, middle, inner;
  int length;
};

struct Jobs {
  int first_blocks[kMostCopies];  // Past the last block for a job that is not there.
  Job jobs[kMostCopies];
};

template <class From, class To>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    weight_copy_kernel(const __grid_constant__ Jobs all) {
  int index = 0, group;
#pragma unroll
  for (int step = kMostCopies / 2; step > 0; step /= 2) {
    if (blockIdx.x >= all.first_blocks[index + step]) index += step;
  }
  const Job job = all.jobs[index];
  const WeightCopy& p = job.copy;
  const int first =
      job.groups.divide_small(blockIdx.x - all.first_blocks[index], group) * kSegment + threadIdx.x;
  const int64_t k = int64_t{group} * kWarps + threadIdx.y;
  const From* from = static_cast<const From*>(p.source) + k * p.from_strides[0];
  To* to = static_cast<To*>(p.to) + k * p.to_strides[0];
  asm("" : "+l"(from), "+l"(to));  // Or the compiler computes them again for each value.
  await_earlier_kernels();
  if (k >= p.filters) return;

  From values[kPerThread];
  int places[kPerThread];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    int middle, inner;
    // Places beyond the filter repeat its last value.
    const int at = min(first + u * kWarpSize, job.length - 1);
    const int outer = job.middle.divide_small(job.inner.divide_small(at, inner), middle);
    const auto offset = [&](const auto& strides) {
      return outer * int(strides[1]) + middle * int(strides[2]) + inner * int(strides[3]);
    };
    values[u] = from[offset(p.from_strides)];
    places[u] = offset(p.to_strides);
  }
  float scale = p.gamma ? p.gamma[k] : 1;
  if (p.variance) scale /= sqrtf(p.variance[k] + p.eps);
  if (p.shift && first == 0)
    static_cast<To*>(p.shift)[k] = (p.beta ? p.beta[k] : 0) - p.mean[k] * scale;
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) to[places[u]] = float(values[u]) * scale;
}

}  // namespace fusedconv
