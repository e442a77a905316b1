// Casts, reorders and scales several weights in one launch. A warp writes 256 neighbouring values
// of one filter, and gathers them through L1. Weights are small, so instructions are the limit.
#include <cstdlib>
#include <utility>

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv {
namespace {

constexpr int kWarps = 4, kPerThread = 8, kSegment = kWarpSize * kPerThread;
constexpr int kMostCopies = 6;

struct Job {
  WeightCopy copy;  // With a filter's dimensions in the result's order.
  Divisor groups{1}, middle{1}, inner{1};
  int length, first_block;
};

struct Jobs {
  Job jobs[kMostCopies];
  int count;
};

template <class From, class To>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    weight_copy_kernel(const __grid_constant__ Jobs all) {
  int index = all.count - 1, group;
  while (blockIdx.x < all.jobs[index].first_block) --index;
  const Job job = all.jobs[index];
  const WeightCopy& p = job.copy;
  const int first =
      job.groups.divide_small(blockIdx.x - job.first_block, group) * kSegment + threadIdx.x;
  const int64_t k = int64_t{group} * kWarps + threadIdx.y;
  const From* from = static_cast<const From*>(p.from) + k * p.from_strides[0];
  To* to = static_cast<To*>(p.to) + k * p.to_strides[0];
  asm("" : "+l"(from), "+l"(to));  // Or the compiler computes them again for each value.
  await_earlier_kernels();
  if (k >= p.shape[0]) return;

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
  if (p.scale && first == 0) {
    p.scale[k] = scale;
    static_cast<To*>(p.shift)[k] = (p.beta ? p.beta[k] : 0) - p.mean[k] * scale;
  }
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) to[places[u]] = float(values[u]) * scale;
}

WeightCopy in_order_of_result(WeightCopy copy) {
  const auto exchange = [&](int i, int j) {
    for (auto* sizes : {&copy.shape, &copy.from_strides, &copy.to_strides})
      std::swap((*sizes)[i], (*sizes)[j]);
  };
  const bool is_scaled = copy.gamma || copy.variance || copy.scale;
  if (copy.to_strides[0] == 1 && !is_scaled) exchange(0, 1);
  if (copy.to_strides[1] == 1) {
    exchange(1, 2);
    exchange(2, 3);
  }
  for (const auto& strides : {copy.from_strides, copy.to_strides}) {
    int64_t span = 0;
    for (int i = 1; i < 4; ++i) span += (copy.shape[i] - 1) * std::abs(strides[i]);
    if (span > INT32_MAX) throw std::invalid_argument("fusedconv: a filter spans 2^31 elements");
  }
  return copy;
}

void launch(const Jobs& all, int64_t blocks, cudaStream_t stream) {
  dispatch_dtype(all.jobs[0].copy.from_dtype, [&](auto from) {
    dispatch_dtype(all.jobs[0].copy.to_dtype, [&](auto to) {
      if constexpr (sizeof(from) > 4 || sizeof(to) > 4) {
        throw std::invalid_argument("fusedconv: the weight kernel takes no float64");
      } else {
        launch_early<weight_copy_kernel<decltype(from), decltype(to)>>(
            {grid_size(blocks), dim3(kWarpSize, kWarps)}, stream, all);
      }
    });
  });
}

}  // namespace

void launch_weight_copies(const std::vector<WeightCopy>& copies, cudaStream_t stream) {
  for (size_t done = 0; done < copies.size();) {
    Jobs all{};
    int64_t blocks = 0;
    const WeightCopy& leader = copies[done];
    for (; all.count < kMostCopies && done < copies.size(); ++all.count, ++done) {
      const WeightCopy copy = in_order_of_result(copies[done]);
      if (copy.from_dtype != leader.from_dtype || copy.to_dtype != leader.to_dtype) break;
      const auto [filters, outer, middle, inner] = copy.shape;
      const int length = grid_size(outer * middle * inner + kSegment) - kSegment;
      const int64_t groups = ceil_div(filters, kWarps);
      all.jobs[all.count] = {copy,           Divisor(groups), Divisor(middle),
                             Divisor(inner), length,          static_cast<int>(blocks)};
      blocks += groups * ceil_div(length, kSegment);
    }
    launch(all, blocks, stream);
  }
}

}  // namespace fusedconv
