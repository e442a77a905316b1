// What follows from each image's means: a global average pool, and squeeze-excite's two layers.
// Both start from moments as in group_norm.cuh, and read the first power once.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::squeeze {

constexpr int kMeanThreads = 256, kThreads = 512, kRows = 4, kInFlight = 4, kMostBlocks = 8;

struct Sums {
  const double* moments;
  double inverse_pixels;
  int images, parts, channels;
  int width_bits;  // A block's threads lie this many bits across the channels, and then the parts.

  // The means of `count` channels of some images, as rows `pitch` apart. Those of images beyond the
  // batch are zero. The whole block must call this, and may read the means after it.
  template <int Images, int Threads>
  __device__ __forceinline__ void average(int image, int first, int count, float* means, int pitch,
                                          float* of_threads) const {
    const int width = 1 << width_bits, depth = Threads >> width_bits;
    const int thread = threadIdx.x, level = thread >> width_bits;
    for (int start = 0; start < count; start += width) {
      const int column = start + (thread & (width - 1));
      const double* from = moments + int64_t{image} * parts * channels + first + column;
      double sums[Images] = {};
      for (int part = column < count ? level : parts; part < parts; part += kInFlight * depth) {
        double terms[kInFlight][Images];
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
          for (int i = 0; i < Images; ++i) {
            const bool exists = part + j * depth < parts && image + i < images;
            terms[j][i] = exists ? from[int64_t{i * parts + part + j * depth} * channels] : 0;
          }
        }
#pragma unroll
        for (int j = 0; j < kInFlight * Images; ++j)
          sums[j % Images] += terms[j / Images][j % Images];
      }
#pragma unroll
      for (int i = 0; i < Images; ++i) of_threads[i * Threads + thread] = sums[i] * inverse_pixels;
      __syncthreads();
      for (int i = level; i < Images && column < count; i += depth) {
        float mean = 0;
        for (int j = 0; j < min(depth, parts); ++j)
          mean += of_threads[i * Threads + j * width + column - start];
        means[i * pitch + column] = mean;
      }
      __syncthreads();
    }
  }
};

template <class Epilogue>
struct MeanParameters {
  Sums fixed;
  Divisor blocks_across;
  Epilogue epilogue;
};

// A block has 8 to 256 channels of one image. A thread sums some parts of one channel, and then the
// first few finish eight channels each.
template <class Epilogue>
__global__ void __launch_bounds__(kMeanThreads) mean_kernel(const MeanParameters<Epilogue> p) {
  __shared__ fused::Values means[kMeanThreads / fused::kLanes];
  __shared__ float of_threads[kMeanThreads];
  const Sums& sums = p.fixed;
  int across;
  const int image = p.blocks_across.divide_small(blockIdx.x, across);
  const int first = across << sums.width_bits, own = threadIdx.x * fused::kLanes;
  const int count = min(1 << sums.width_bits, sums.channels - first);
  await_earlier_kernels();
  sums.average<1, kMeanThreads>(image, first, count, reinterpret_cast<float*>(means), 0,
                                of_threads);
  if (own < count)
    p.epilogue.finish(means[threadIdx.x], {image, image}, {first + own, sums.channels});
}

// A thread has N sums, from `first` on. While its team has more bits, it trades half of them for a
// neighbour's share of the other half. In the end one member calls `store` for each total.
template <int N, class Store>
__device__ __forceinline__ void scatter_totals(Pack<float, N> sums, int first, int bit, int team,
                                               const Store& store) {
  if constexpr (N == 1) {
    const bool is_first = (threadIdx.x & (team - 1)) < bit;
    for (; bit < team; bit *= 2) sums[0] += __shfl_xor_sync(~0u, sums[0], bit);
    if (is_first) store(first, sums[0]);
  } else if (bit < team) {
    const bool is_upper = threadIdx.x & bit;
    Pack<float, N / 2> kept;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float lower = sums[i], upper = sums[i + N / 2];
      kept[i] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, bit);
    }
    scatter_totals(kept, first + (is_upper ? N / 2 : 0), 2 * bit, team, store);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) store(first + i, sums[i]);
  }
}

struct Layer {
  const void *weight, *bias;  // The bias is optional.
  int team_bits;
};

// A part of a layer's weight, and of its bias if it is to be added.
template <class T, class Bias>
struct Matrix {
  const T* weight;
  const Bias* bias;
  int rows, columns, pitch, team_bits;
};

// One for each image, in shared memory.
struct Vectors {
  float* data;
  int pitch;
};

// A team of up to 32 threads owns four rows at a time, and a thread Width columns in turn, so each
// weight is loaded once and each element of a vector serves four. The whole block must call this.
template <int Images, int Width, class T, class Bias>
__device__ __forceinline__ void multiply(const Matrix<T, Bias>& m, Vectors in, Vectors out) {
  const int team = 1 << m.team_bits, member = threadIdx.x & (team - 1), step = team * Width;
  const int warps_first_row = ((threadIdx.x & -kWarpSize) >> m.team_bits) * kRows;
  for (int top = 0; top + warps_first_row < m.rows; top += (kThreads >> m.team_bits) * kRows) {
    const int row = top + (threadIdx.x >> m.team_bits) * kRows;
    const auto row_at = [&](int r) { return min(row + r, m.rows - 1); };
    Bias biases[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) biases[r] = m.bias && member == 0 ? m.bias[row_at(r)] : Bias{};
    Pack<float, Images * kRows> sums{};
    for (int column = member * Width; column < m.columns; column += kInFlight * step) {
      Words<T, Width> words[kInFlight][kRows];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const T* at = m.weight + row_at(r) * m.pitch + column + j * step;
          words[j][r] =
              column + j * step < m.columns ? load_words<Width>(at, AllLanes{}) : Words<T, Width>{};
        }
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (column + j * step >= m.columns) break;
#pragma unroll
        for (int i = 0; i < Images; ++i) {
          const auto values = load_pack<Width>(in.data + i * in.pitch + column + j * step);
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            const auto weights = unpack<float, T, Width>(words[j][r]);
#pragma unroll
            for (int k = 0; k < Width; ++k) sums[i * kRows + r] += weights[k] * values[k];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Images * kRows; ++i) sums[i] += static_cast<float>(biases[i % kRows]);
    scatter_totals(sums, 0, 1, team, [&](int i, float total) {
      if (row + i % kRows < m.rows) out.data[i / kRows * out.pitch + row + i % kRows] = total;
    });
  }
}

// Blocks that share some images. There is only one before compute capability 9.0.
struct Cluster {
  int blocks;

  __device__ __forceinline__ void arrive() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  }

  __device__ __forceinline__ void wait() const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Of what each block has in this place of its shared memory. All get the same bits.
  __device__ __forceinline__ float sum(const float* own) const {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) {
      float terms[kMostBlocks], total = 0;
#pragma unroll
      for (int rank = 0; rank < kMostBlocks; ++rank) {
        const float* theirs;
        asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(rank & (blocks - 1)));
        terms[rank] = rank < blocks ? *theirs : 0;
      }
#pragma unroll
      for (int rank = 0; rank < kMostBlocks; ++rank) total += terms[rank];
      return total;
    }
#endif
    return *own;
  }
};

template <class Function, int Numbers>
struct Activation {
  float numbers[Numbers];

  __device__ __forceinline__ float operator()(float x) const {
    float y;
    Function::apply(&x, numbers, &y);
    return y;
  }
};

struct Geometry {
  Sums sums;
  Layer first, second;
  void* result;
  int hidden, hidden_pitch, slice, cluster_bits;
};

template <class Inner, class Outer>
struct Parameters {
  Geometry fixed;
  Inner inner;
  Outer outer;
};

// The steps of the kernel wait on one another, so the weights start their way to L2 at once.
template <class T>
__device__ __forceinline__ void prefetch_with_grid(const void* data, int count) {
  constexpr int kLine = 128 / sizeof(T);
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i * kLine < count;
       i += int64_t{gridDim.x} * kThreads)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(data) + i * kLine));
}

// A cluster owns up to four images, and each of its blocks a slice of their channels: their means,
// their share of the hidden sums, and their gates. So a cluster reads each weight once, from L2.
// The widths divide the channels and the hidden size. The slice and the hidden pitch are multiples
// of four.
template <class T, class FirstBias, class SecondBias, int Images, int FirstWidth, int SecondWidth,
          class Inner, class Outer>
__global__ void __launch_bounds__(kThreads, 1) excite_kernel(const Parameters<Inner, Outer> p) {
  extern __shared__ Pack<float, 4> excite_memory[];
  const Geometry& g = p.fixed;
  const Vectors own{reinterpret_cast<float*>(excite_memory), g.slice};  // Means, and later gates.
  const Vectors shares{own.data + Images * own.pitch, g.hidden_pitch};
  const Vectors hidden{shares.data + Images * shares.pitch, g.hidden_pitch};
  float* of_threads = hidden.data + Images * hidden.pitch;

  const Cluster cluster{1 << g.cluster_bits};
  const int rank = blockIdx.x & (cluster.blocks - 1), channels = g.sums.channels;
  const int image = (blockIdx.x >> g.cluster_bits) * Images;
  const int first = min(rank * g.slice, channels), count = min(g.slice, channels - first);
  const auto* first_bias = static_cast<const FirstBias*>(g.first.bias);
  const auto* second_bias = static_cast<const SecondBias*>(g.second.bias);
  await_earlier_kernels();

  prefetch_with_grid<T>(g.first.weight, g.hidden * channels);
  prefetch_with_grid<T>(g.second.weight, g.hidden * channels);
  g.sums.average<Images, kThreads>(image, first, count, own.data, own.pitch, of_threads);
  const Matrix<T, FirstBias> narrowing{static_cast<const T*>(g.first.weight) + first,
                                       rank == 0 ? first_bias : nullptr,
                                       g.hidden,
                                       count,
                                       channels,
                                       g.first.team_bits};
  multiply<Images, FirstWidth>(narrowing, own, shares);
  __syncthreads();
  cluster.arrive();
  cluster.wait();

  constexpr int kThreadsPerImage = kThreads / Images;
  const int i = threadIdx.x / kThreadsPerImage, start = threadIdx.x % kThreadsPerImage;
  for (int h = start; h < g.hidden; h += kThreadsPerImage)
    hidden.data[i * hidden.pitch + h] = p.inner(cluster.sum(shares.data + i * shares.pitch + h));
  __syncthreads();
  cluster.arrive();

  const Matrix<T, SecondBias> widening{static_cast<const T*>(g.second.weight) + first * g.hidden,
                                       second_bias ? second_bias + first : nullptr,
                                       count,
                                       g.hidden,
                                       g.hidden,
                                       g.second.team_bits};
  multiply<Images, SecondWidth>(widening, hidden, own);
  __syncthreads();
  T* result = static_cast<T*>(g.result) + int64_t{image + i} * channels + first;
  for (int c = start; c < count && image + i < g.sums.images; c += kThreadsPerImage)
    result[c] = p.outer(own.data[i * own.pitch + c]);
  cluster.wait();  // A block's shared memory must outlast the others' reads of it.
}

}  // namespace fusedconv::squeeze
