// Two small launches before each call of a frozen model. The first hashes 2,048 evenly spread
// values of each weight. The second ends at once unless a hash has changed.

#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv {

constexpr int kThreads = 256, kSamplesPerThread = 8, kSamples = kThreads * kSamplesPerThread;

constexpr int kFoldRank = 5;

// Python packs the two tables, so each of their fields is eight bytes.

// One block's share of a tensor that is folded, and the hash of that share when it was last seen.
struct WatchedTensor {
  const void* data;
  int64_t count, item_bytes;
  int64_t first_round, end_round;  // Of kSamplesPerThread, in each of which a thread reads a value.
  uint64_t* fingerprint;
};

struct ChannelVector {
  const void* data;  // Null if it is absent.
  int64_t dtype, stride;
};

// (source - mean) * gamma / sqrt(variance + eps) + beta, with channels along the first dimension.
struct FoldTerm {
  const void* source;  // Null for `fill` everywhere.
  int64_t dtype, strides[kFoldRank];
  ChannelVector mean, gamma, variance, beta;
  double eps, fill;
};

// A tensor that is the sum of one or two terms.
struct FoldJob {
  void* result;
  int64_t dtype, count, shape[kFoldRank], strides[kFoldRank], term_count;
  int64_t spreads;  // See `load_spread`.
  FoldTerm terms[2];
};

static_assert(sizeof(WatchedTensor) == 6 * 8 && sizeof(FoldJob) == (15 + 2 * 21) * 8);

struct RefoldParams {
  const WatchedTensor* watched;
  int watched_count;
  const FoldJob* jobs;
  int job_count;
  int* changed;     // Scratch, one for each entry of `watched`.
  int* overflowed;  // In host memory. Set if scaling took a finite weight beyond float16.
  bool force;       // Runs the jobs even if no sample has changed.
};

__device__ uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ (bits >> 29)) * 0xd6e8feb86659fd93ull;
  return bits ^ (bits >> 32);
}

// One value from each of kSamples equal stretches, at a place that differs between them.
template <class Bits>
__device__ uint64_t hash_samples(const WatchedTensor& tensor) {
  const uint32_t stretch = max(tensor.count / kSamples, int64_t{1});
  const int64_t spread = max(tensor.count, int64_t{kSamples});
  Bits values[kSamplesPerThread];
#pragma unroll
  for (int u = 0; u < kSamplesPerThread; ++u) {
    const uint32_t i = u * kThreads + threadIdx.x;
    const int64_t place = i * spread / kSamples + i * 1000003u % stretch;
    const bool is_read = u >= tensor.first_round && u < tensor.end_round && place < tensor.count;
    values[u] = is_read ? static_cast<const Bits*>(tensor.data)[place] : 0;
  }
  uint64_t hash = 0;
#pragma unroll
  for (int u = 0; u < kSamplesPerThread; ++u) {
    hash += mix(values[u] + (u * kThreads + threadIdx.x + 1) * 0xa0761d6478bd642full);
  }
  return hash;
}

__global__ void __launch_bounds__(kThreads) sample_weights_kernel(const RefoldParams p) {
  __shared__ uint64_t hashes[kThreads / 32];
  const WatchedTensor tensor = p.watched[blockIdx.x];  // No kernel writes this table.
  await_earlier_kernels();
  const uint64_t before = threadIdx.x == 0 ? *tensor.fingerprint : 0;
  uint64_t hash = tensor.item_bytes == 2   ? hash_samples<uint16_t>(tensor)
                  : tensor.item_bytes == 4 ? hash_samples<uint32_t>(tensor)
                                           : hash_samples<uint64_t>(tensor);
  for (int lanes = 16; lanes > 0; lanes /= 2) hash += __shfl_xor_sync(~0u, hash, lanes);
  if (threadIdx.x % 32 == 0) hashes[threadIdx.x / 32] = hash;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) hash += hashes[warp];
  p.changed[blockIdx.x] = hash != before;
  *tensor.fingerprint = hash;
}

__device__ double load(const void* data, int64_t dtype, int64_t place) {
  switch (DType(dtype)) {
    case DType::kHalf:
      return float(static_cast<const Half*>(data)[place]);
    case DType::kBFloat16:
      return float(static_cast<const BFloat16*>(data)[place]);
    case DType::kFloat:
      return static_cast<const float*>(data)[place];
    default:
      return static_cast<const double*>(data)[place];
  }
}

// The source's window is one smaller than the result's. It is flipped, and each tap counts for 2x2.
__device__ double load_spread(const FoldJob& job, const FoldTerm& term, const int64_t* index) {
  const int64_t rows = job.shape[2] - 1, columns = job.shape[3] - 1, *strides = term.strides;
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const int64_t row = rows - index[2] - i / 2, column = columns - index[3] - i % 2;
    if (row < 0 || row >= rows || column < 0 || column >= columns) continue;
    const int64_t tap = row * strides[2] + column * strides[3];
    sum += load(term.source, term.dtype, index[0] * strides[0] + index[1] * strides[1] + tap);
  }
  return sum;
}

__device__ void fold_element(const FoldJob& job, int64_t element, int* overflowed) {
  int64_t index[kFoldRank];
#pragma unroll
  for (int d = kFoldRank - 1; d > 0; --d) {
    index[d] = element % job.shape[d];
    element /= job.shape[d];
  }
  index[0] = element;
  const auto place = [&](const int64_t* strides) {
    int64_t offset = 0;
#pragma unroll
    for (int d = 0; d < kFoldRank; ++d) offset += index[d] * strides[d];
    return offset;
  };
  const auto at = [&](const ChannelVector& v) {
    return load(v.data, v.dtype, index[0] * v.stride);
  };
  double sum = 0;
  for (int t = 0; t < job.term_count; ++t) {
    const FoldTerm& term = job.terms[t];
    double value = job.spreads   ? load_spread(job, term, index)
                   : term.source ? load(term.source, term.dtype, place(term.strides))
                                 : term.fill;
    if (term.mean.data) value -= at(term.mean);
    if (term.gamma.data) value *= at(term.gamma);
    if (term.variance.data) value /= sqrt(at(term.variance) + term.eps);
    if (term.beta.data) value += at(term.beta);
    sum = t == 0 ? value : sum + value;
  }
  const bool may_grow = job.spreads || (job.terms[0].variance.data && !job.terms[0].mean.data);
  if (may_grow && DType(job.dtype) == DType::kHalf && isfinite(sum) && fabs(sum) >= 65520) {
    *overflowed = 1;
  }
  store_as(DType(job.dtype), job.result, place(job.strides), sum);
}

__global__ void __launch_bounds__(kThreads) fold_weights_kernel(const RefoldParams p) {
  await_earlier_kernels();
  int changed = p.force;
  for (int i = threadIdx.x; i < p.watched_count; i += kThreads) changed |= p.changed[i];
  if (!__syncthreads_or(changed)) return;
  for (int j = 0; j < p.job_count; ++j) {
    const FoldJob& job = p.jobs[j];
    const int64_t step = int64_t{gridDim.x} * kThreads;
    for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < job.count; i += step) {
      fold_element(job, i, p.overflowed);
    }
  }
}

}  // namespace fusedconv
