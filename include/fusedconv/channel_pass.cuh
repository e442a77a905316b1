// One pass over a dense tensor in which each of a thread's lanes stays with one channel, so that it
// reads per-channel constants once and can sum by channel. It uses no atomics, so the sums are
// deterministic: it leaves partial ones, which totals_kernel adds up.
//
// Where a channel's elements lie in long runs, a warp takes eight packs a thread of one run.
// Otherwise the tensor is seen as rows that repeat the pattern of channels, and a thread walks
// along one column of packs.
//
// An Op has the constants kSums and kInFlight, `constants(at)`, and two steps that are kept apart
// so that several loads are in flight: `load(at, lanes)`, and `finish(loaded, constants, at, lanes,
// terms)`, which stores its results and sets the sums' terms.
#pragma once

#include "fusedconv/elementwise.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::channel_pass {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 8;

template <class T>
constexpr int kChunk = kWarpSize * kPacksPerThread * kLanes<T>;

// Handles `count` packs at index, index + step, ... as far as they lie within [begin, end). Their
// lanes have the channels of the pack at `home`.
template <class T, bool Whole, class Op>
__device__ __forceinline__ void walk(const Op& op, int64_t home, int64_t index, int64_t step,
                                     int count, int64_t begin, int64_t end,
                                     Values<T> (&sums)[Op::kSums]) {
  constexpr int N = kLanes<T>;
  const auto lanes_at = [&](int64_t at) {
    if constexpr (Whole) {
      return AllLanes{};
    } else {
      return Lanes{at < begin ? static_cast<int>(begin - at) : 0, lanes_before<N>(at, end).last};
    }
  };
  if (count <= 0) return;
  const auto constants = op.constants(home);
  for (; count > 0; count -= Op::kInFlight, index += Op::kInFlight * step) {
    decltype(op.load(index, Lanes{})) loaded[Op::kInFlight];
#pragma unroll
    for (int u = 0; u < Op::kInFlight; ++u) {
      if (u < count) loaded[u] = op.load(index + u * step, lanes_at(index + u * step));
    }
#pragma unroll
    for (int u = 0; u < Op::kInFlight; ++u) {
      if (u >= count) return;
      const auto lanes = lanes_at(index + u * step);
      Values<T> terms[Op::kSums] = {};
      op.finish(loaded[u], constants, index + u * step, lanes, terms);
#pragma unroll
      for (int k = 0; k < Op::kSums; ++k) {
        if constexpr (!Whole) {
          if (lanes.last - lanes.first < N) {
            // These lanes belong to another channel, or to none.
#pragma unroll
            for (int i = 0; i < N; ++i) terms[k][i] = lanes.contains(i) ? terms[k][i] : 0;
          }
        }
        sums[k] += terms[k];
      }
    }
  }
}

template <class Op>
struct Runs {
  Op op;
  void* partials;  // Null if nothing is summed.
  int64_t run, items;
  Divisor chunks;
};

template <class T, class Op>
__global__ void __launch_bounds__(kThreads) runs_kernel(const Runs<Op> plan) {
  auto* partials = static_cast<Acc<T>*>(plan.partials);
  const int64_t run = plan.run, items = plan.items;
  constexpr int N = kLanes<T>;
  await_earlier_kernels();
  const int64_t item = int64_t{blockIdx.x} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (item >= items) return;
  int64_t chunk;
  const int64_t begin = plan.chunks.divide(item, chunk) * run;
  const int64_t start = (begin & -int64_t{N}) + chunk * kChunk<T>;
  const int64_t first = start + threadIdx.x % kWarpSize * N;
  const int64_t end = min(begin + run, start + kChunk<T>);
  Values<T> sums[Op::kSums] = {};
  walk<T, false>(plan.op, begin, first, kWarpSize * N, ceil_div(end - first, kWarpSize * N), begin,
                 end, sums);
  if (!partials) return;
#pragma unroll
  for (int k = 0; k < Op::kSums; ++k) {
    Acc<T> sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += sums[k][i];
    sum = warp_sum(sum);
    if (threadIdx.x % kWarpSize == 0) partials[k * items + item] = sum;
  }
}

template <class Op>
struct Columns {
  Op op;
  void* partials;
  int64_t count, row_length, rows;
  Divisor across;
  int64_t down;
  bool sweeps;  // All blocks move together from the end of the tensor to its start.
  bool from_end;
};

// A summing pass sweeps backwards. It meets what the kernel before it left in L2, and leaves the
// start there for the one after. Other passes give each block a few neighbouring rows, and may hand
// those out from the end for the same reason.
// Resident is how many blocks of it a multiprocessor must have registers for.
template <class T, class Op, bool Whole, int Resident>
__global__ void __launch_bounds__(kThreads, Resident) columns_kernel(const Columns<Op> plan) {
  auto* partials = static_cast<Acc<T>*>(plan.partials);
  __shared__ Values<T> shared[Op::kSums][kThreads];
  await_earlier_kernels();
  int across;
  const int block = plan.from_end ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int down = plan.across.divide_small(block, across);
  const int64_t column = (int64_t{across} * blockDim.x + threadIdx.x) * kLanes<T>;
  Values<T> sums[Op::kSums] = {};
  if (column < plan.row_length) {
    const int64_t skip = plan.sweeps ? plan.down * blockDim.y : blockDim.y;
    const int64_t row =
        int64_t{down} * blockDim.y * (plan.sweeps ? 1 : kPacksPerThread) + threadIdx.y;
    const int64_t left = ceil_div(plan.rows - row, skip);
    walk<T, Whole>(plan.op, column,
                   (plan.sweeps ? plan.rows - 1 - row : row) * plan.row_length + column,
                   (plan.sweeps ? -skip : skip) * plan.row_length,
                   plan.sweeps ? left : min(left, int64_t{kPacksPerThread}), 0, plan.count, sums);
  }
  if (!partials) return;
#pragma unroll
  for (int k = 0; k < Op::kSums; ++k) shared[k][threadIdx.y * blockDim.x + threadIdx.x] = sums[k];
  __syncthreads();
  const int64_t first = int64_t{across} * blockDim.x * kLanes<T>;
  const int width = min(int64_t{blockDim.x} * kLanes<T>, plan.row_length - first);
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < width; i += blockDim.x * blockDim.y) {
#pragma unroll
    for (int k = 0; k < Op::kSums; ++k) {
      Acc<T> sum = 0;
      for (unsigned y = 0; y < blockDim.y; ++y)
        sum += shared[k][y * blockDim.x + i / kLanes<T>][i % kLanes<T>];
      partials[(k * plan.down + down) * plan.row_length + first + i] = sum;
    }
  }
}

constexpr int kTotalsThreads = 512;

template <class Done>
struct Totals {
  Done done;
  const void* partials;
  Extent extent;  // Of each sum's partials.
  Divisor inner;
  int width;
};

// A block adds up `width` channels' partial sums in float64, and calls done(channel, totals).
template <class F, int Sums, class Done>
__global__ void __launch_bounds__(kTotalsThreads) totals_kernel(const Totals<Done> p) {
  const auto* partials = static_cast<const F*>(p.partials);
  const Extent& e = p.extent;
  const int width = p.width;
  constexpr int kWarps = kTotalsThreads / kWarpSize;
  __shared__ double shared[Sums][kWarps][kWarpSize];
  const int64_t channel = int64_t{blockIdx.x} * width + threadIdx.x % width;
  const int64_t terms = channel < e.channels ? e.count / e.channels : 0;
  await_earlier_kernels();
  double totals[Sums] = {};
#pragma unroll 8
  for (int64_t i = threadIdx.x / width; i < terms; i += kTotalsThreads / width) {
    int64_t within = 0;
    const int64_t outer = width > 1 ? i : p.inner.divide(i, within);
#pragma unroll
    for (int k = 0; k < Sums; ++k)
      totals[k] += partials[k * e.count + (outer * e.channels + channel) * e.inner + within];
  }
#pragma unroll
  for (int k = 0; k < Sums; ++k) {
    for (int offset = kWarpSize / 2; offset >= width; offset /= 2)
      totals[k] += __shfl_down_sync(~0u, totals[k], offset);
    shared[k][threadIdx.x / kWarpSize][threadIdx.x % kWarpSize] = totals[k];
  }
  __syncthreads();
  if (threadIdx.x >= width || channel >= e.channels) return;
#pragma unroll
  for (int i = Sums; i < kWarps * Sums; ++i)
    totals[i % Sums] += shared[i % Sums][i / Sums][threadIdx.x];
  p.done(channel, totals);
}

}  // namespace fusedconv::channel_pass
