// Keeps a frozen model's folded weights up to date, on the device and without the host.
//
// fusedconv/backends/cuda/fold.py packs these structs, so each field is eight bytes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace fusedconv {

constexpr int kFoldRank = 5;

// The memory of one tensor that is folded, and the hash of its sample when it was last seen.
struct WatchedTensor {
  const void* data;
  int64_t count, item_bytes;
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
  FoldTerm terms[2];
};

static_assert(sizeof(WatchedTensor) == 4 * 8 && sizeof(FoldJob) == (14 + 2 * 21) * 8);

struct RefoldParams {
  const WatchedTensor* watched;
  int watched_count;
  const FoldJob* jobs;
  int job_count;
  int* changed;     // Scratch, one for each watched tensor.
  int* overflowed;  // In host memory. Set if scaling took a finite weight beyond float16.
  bool force;
};

// Runs all the jobs if the sample of any watched tensor has changed.
void launch_refold(const RefoldParams& params, cudaStream_t stream);

}  // namespace fusedconv
