// One pass over a dense tensor in which each of a thread's lanes stays with one channel, so that it
// reads per-channel constants once and can sum by channel. It uses no atomics, so the sums are
// deterministic: it leaves partial ones, which launch_totals() adds up.
//
// Where a channel's elements lie in long runs, a warp takes eight packs a thread of one run.
// Otherwise the tensor is seen as rows that repeat the pattern of channels, and a thread walks
// along one column of packs.
//
// An Op has the constants kSums, kInFlight and kResident (blocks that its registers allow),
// `is_aligned()`, `constants(at)`, and two steps that are kept apart so that several loads are in
// flight: `load(at, lanes)`, and `finish(loaded, constants, at, lanes, terms)`, which stores its
// results and sets the sums' terms.
#pragma once

#include <algorithm>
#include <numeric>

#include "fusedconv/elementwise.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::channel_pass {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 8;
constexpr int kShortestRun = 128;
constexpr int kWidestBlock = 32;  // Packs. Narrow, tall blocks leave few partial sums.
constexpr int kMostResident = 4;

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

template <class T, class Op>
__global__ void __launch_bounds__(kThreads)
    runs_kernel(const Op op, Acc<T>* partials, int64_t run, int64_t items, const Divisor chunks) {
  constexpr int N = kLanes<T>;
  await_earlier_kernels();
  const int64_t item = int64_t{blockIdx.x} * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (item >= items) return;
  int64_t chunk;
  const int64_t begin = chunks.divide(item, chunk) * run;
  const int64_t start = (begin & -int64_t{N}) + chunk * kChunk<T>;
  const int64_t first = start + threadIdx.x % kWarpSize * N;
  const int64_t end = min(begin + run, start + kChunk<T>);
  Values<T> sums[Op::kSums] = {};
  walk<T, false>(op, begin, first, kWarpSize * N, ceil_div(end - first, kWarpSize * N), begin, end,
                 sums);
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

struct Columns {
  int64_t count, row_length, rows;
  Divisor across;
  int64_t down;
  bool sweeps;  // All blocks move together from the end of the tensor to its start.
};

// A summing pass sweeps backwards. It meets what the kernel before it left in L2, and leaves the
// start there for the one after. Other passes give each block a few neighbouring rows.
template <class T, class Op, bool Whole>
__global__ void __launch_bounds__(kThreads, Whole || sizeof(T) == 4 ? Op::kResident : 2)
    columns_kernel(const Op op, Acc<T>* partials, const Columns plan) {
  __shared__ Values<T> shared[Op::kSums][kThreads];
  await_earlier_kernels();
  int across;
  const int down = plan.across.divide_small(blockIdx.x, across);
  const int64_t column = (int64_t{across} * blockDim.x + threadIdx.x) * kLanes<T>;
  Values<T> sums[Op::kSums] = {};
  if (column < plan.row_length) {
    const int64_t skip = plan.sweeps ? plan.down * blockDim.y : blockDim.y;
    const int64_t row =
        int64_t{down} * blockDim.y * (plan.sweeps ? 1 : kPacksPerThread) + threadIdx.y;
    const int64_t left = ceil_div(plan.rows - row, skip);
    walk<T, Whole>(op, column, (plan.sweeps ? plan.rows - 1 - row : row) * plan.row_length + column,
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

// A run that starts inside a pack reaches a little further from that pack's start.
template <class T>
int64_t chunks_per_run(int64_t run) {
  return ceil_div(run % kLanes<T> == 0 ? run : run + kLanes<T> - 1, kChunk<T>);
}

// A summing pass is one wave of `resident` blocks a multiprocessor. Other passes give 0.
template <class T>
Columns plan_columns(const Extent& extent, int resident, dim3& block) {
  const int64_t row_length = std::lcm<int64_t>(extent.channels * extent.inner, kLanes<T>);
  const int64_t columns = row_length / kLanes<T>, across = ceil_div(columns, kWidestBlock);
  const int64_t rows = ceil_div(extent.count, row_length);
  block.x = ceil_div(columns, across);
  block.y = kThreads / block.x;
  int64_t down = ceil_div(rows, block.y * kPacksPerThread);
  if (resident) down = std::clamp<int64_t>(resident * multiprocessors() / across, 1, down);
  return {extent.count, row_length, rows, Divisor(across), down, resident > 0};
}

template <class T>
Extent partials_of(const Extent& extent, int resident) {
  if (extent.inner < kShortestRun) {
    dim3 block;
    const Columns plan = plan_columns<T>(extent, resident, block);
    return {plan.down * plan.row_length, extent.channels, extent.inner};
  }
  const int64_t chunks = chunks_per_run<T>(extent.inner);
  return {extent.count / extent.inner * chunks, extent.channels, chunks};
}

// With null partials it sums nothing.
template <class T, class Op>
void launch(const Op& op, const Extent& extent, void* partials, cudaStream_t stream) {
  static_assert(Op::kResident <= kMostResident);
  auto* sums = static_cast<Acc<T>*>(partials);
  if (extent.inner < kShortestRun) {
    LaunchShape shape;
    const Columns plan = plan_columns<T>(extent, sums ? Op::kResident : 0, shape.block);
    shape.grid = grid_size(plan.across.value() * plan.down);
    if constexpr (sizeof(T) == 2) {
      if (op.is_aligned() && plan.count % plan.row_length == 0)
        return launch_early<columns_kernel<T, Op, true>>(shape, stream, op, sums, plan);
    }
    launch_early<columns_kernel<T, Op, false>>(shape, stream, op, sums, plan);
  } else {
    const int64_t chunks = chunks_per_run<T>(extent.inner);
    const int64_t items = extent.count / extent.inner * chunks;
    launch_early<runs_kernel<T, Op>>({grid_size(ceil_div(items, kThreads / kWarpSize)), kThreads},
                                     stream, op, sums, extent.inner, items, Divisor(chunks));
  }
}

constexpr int kTotalsThreads = 512;

// A block adds up `width` channels' partial sums in float64, and calls done(channel, totals).
template <class F, int Sums, class Done>
__global__ void __launch_bounds__(kTotalsThreads)
    totals_kernel(const F* partials, const Extent e, const Divisor inner, int width,
                  const Done done) {
  constexpr int kWarps = kTotalsThreads / kWarpSize;
  __shared__ double shared[Sums][kWarps][kWarpSize];
  const int64_t channel = int64_t{blockIdx.x} * width + threadIdx.x % width;
  const int64_t terms = channel < e.channels ? e.count / e.channels : 0;
  await_earlier_kernels();
  double totals[Sums] = {};
#pragma unroll 8
  for (int64_t i = threadIdx.x / width; i < terms; i += kTotalsThreads / width) {
    int64_t within = 0;
    const int64_t outer = width > 1 ? i : inner.divide(i, within);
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
  done(channel, totals);
}

// `e` is the extent of each sum's partials.
template <int Sums, class F, class Done>
void launch_totals(const Extent& e, const F* partials, const Done& done, cudaStream_t stream) {
  const int width = e.inner == 1 ? 8 : 1;
  launch_early<totals_kernel<F, Sums, Done>>(
      {grid_size(ceil_div(e.channels, width)), kTotalsThreads}, stream, partials, e,
      Divisor(e.inner), width, done);
}

template <class T, class Op, class Done>
void launch_with_totals(const Op& op, const Extent& extent, void* partials, const Done& done,
                        cudaStream_t stream) {
  launch<T>(op, extent, partials, stream);
  if (!partials) return;
  launch_totals<Op::kSums>(partials_of<T>(extent, Op::kResident), static_cast<Acc<T>*>(partials),
                           done, stream);
}

}  // namespace fusedconv::channel_pass
