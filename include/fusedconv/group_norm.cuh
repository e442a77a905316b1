// Group and instance norm in three steps: each image's moments, a scale and a shift from those, and
// then any kernel's prologue or epilogue.
//
// Moments are float64 of the shape (powers, images, parts, channels), and yet to be summed over
// parts. They are the sums of x, and with two powers also of its square.
#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv::group_norm {

constexpr int kLanes = 8, kThreads = 256, kInFlight = 4, kMostThreads = 1024;
using Values = Pack<float, kLanes>;

struct MomentsParameters {
  const void* x;
  double* moments;
  int64_t power_stride;
  int pitch, channels, pixels, part_pixels;
  int rows, runs;  // How many times the block's threads cover its packs, and its channels.
  Divisor packs, width, blocks_across, parts;
};

// A block has one part of one image, and up to 256 of its channels. A thread owns eight channels of
// every `rows`th pixel. It reads x once, and writes 8 bytes for each power and channel.
//
// Plain float sums of squares would cancel where the mean is large. These are taken around the
// part's first pixel, and only the totals are moved back to zero, in float64.
template <class T, int Powers>
__global__ void __launch_bounds__(kThreads, 4) moments_kernel(const MomentsParameters p) {
  __shared__ Values of_threads[Powers][kThreads], pivots[kThreads / kLanes];
  __shared__ float of_runs[Powers][kThreads];
  const int thread = threadIdx.x, width = p.width.value;
  int across, part, pack;
  const int image_part = p.blocks_across.divide_small(blockIdx.x, across);
  const int image = p.parts.divide_small(image_part, part);
  const int row = p.packs.divide_small(thread, pack);
  const int first = min(part * p.part_pixels, p.pixels);
  const int count = min(p.part_pixels, p.pixels - first);
  const T* x = static_cast<const T*>(p.x) + int64_t{image * p.pixels} * p.pitch +
               min(across * width + pack * kLanes, p.channels - kLanes);
  const auto load = [&](int i) {
    return load_words<kLanes>(x + int64_t{min(first + i, p.pixels - 1)} * p.pitch, AllLanes{});
  };
  // Past the part's end it stays on the last pixel, which is in the cache.
  Words<T, kLanes> words[kInFlight];
  const auto load_round = [&](int i) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) words[j] = load(min(i + j * p.rows, max(count - 1, 0)));
  };
  await_earlier_kernels();

  load_round(row);
  Values pivot{}, sums[Powers] = {};
  if constexpr (Powers == 2) {
    pivot = unpack<float, T, kLanes>(load(0));
#pragma unroll
    for (int k = 0; k < kLanes; ++k) pivot[k] = isfinite(pivot[k]) ? pivot[k] : 0;
    if (row == 0) pivots[pack] = pivot;
  }
  for (int i = row;;) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j, i += p.rows) {
      const Values values = unpack<float, T, kLanes>(words[j]);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const float offset = i < count ? values[k] - pivot[k] : 0;
        sums[0][k] += offset;
        if constexpr (Powers == 2) sums[1][k] += offset * offset;
      }
    }
    if (i >= count) break;
    load_round(i);
  }
  // The threads beyond the last whole row have repeated the work of others, and are left out below.
#pragma unroll
  for (int power = 0; power < Powers; ++power) of_threads[power][thread] = sums[power];
  __syncthreads();

  int column;
  const int run = p.width.divide_small(thread, column);
#pragma unroll
  for (int power = 0; power < Powers; ++power) {
    const float* table = reinterpret_cast<const float*>(of_threads[power]);
    float sum = 0;
    for (int i = run; i < p.rows; i += p.runs) sum += table[i * width + column];
    of_runs[power][thread] = sum;
  }
  __syncthreads();

  const int channel = across * width + column;
  if (run > 0 || channel >= p.channels) return;
  float totals[Powers] = {};
  for (int i = 0; i < p.runs; ++i) {
#pragma unroll
    for (int power = 0; power < Powers; ++power)
      totals[power] += of_runs[power][i * width + column];
  }
  double* to = p.moments + int64_t{image_part} * p.channels + channel;
  if constexpr (Powers == 2) {
    const double centre = pivots[column / kLanes][column % kLanes], sum = totals[0];
    to[0] = sum + count * centre;
    to[p.power_stride] = totals[1] + (isfinite(sum) ? centre * (2 * sum + count * centre) : 0);
  } else {
    to[0] = totals[0];
  }
}

struct FactorsParameters {
  const double* moments;
  const void *gamma, *beta;  // Optional.
  float *scale, *shift;
  int64_t power_stride;
  double inverse_count, eps;
  int gamma_stride, beta_stride, channels, parts;
  int teams, team_bits;
  Divisor groups, group_channels;
};

// A team of 1 to 1,024 threads owns one group of one image. It reads that group's moments once, and
// writes 8 bytes for each channel.
template <class Gamma, class Beta>
__global__ void __launch_bounds__(kMostThreads) factors_kernel(const FactorsParameters p) {
  __shared__ double of_warps[2][kMostThreads / kWarpSize];
  const int size = 1 << p.team_bits, member = threadIdx.x & (size - 1);
  const int team = blockIdx.x * (blockDim.x >> p.team_bits) + (threadIdx.x >> p.team_bits);
  const int group_channels = p.group_channels.value;
  int group;
  const int image = p.groups.divide_small(min(team, p.teams - 1), group);
  const int first = group * group_channels;
  const double* from = p.moments + int64_t{image} * p.parts * p.channels + first;
  await_earlier_kernels();

  double sums[2] = {};
  for (int i = member; i < p.parts * group_channels; i += kInFlight * size) {
    double terms[kInFlight][2];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      int channel;
      const int part = p.group_channels.divide_small(i + j * size, channel);
      const double* at = from + int64_t{part} * p.channels + channel;
      terms[j][0] = part < p.parts ? at[0] : 0;
      terms[j][1] = part < p.parts ? at[p.power_stride] : 0;
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) sums[0] += terms[j][0], sums[1] += terms[j][1];
  }
  const auto sum_lanes = [&](int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) {
      for (double& sum : sums) sum += __shfl_xor_sync(~0u, sum, bit);
    }
  };
  sum_lanes(min(size, kWarpSize));
  if (size > kWarpSize) {
    const int warp = threadIdx.x / kWarpSize, warps = size / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) of_warps[0][warp] = sums[0], of_warps[1][warp] = sums[1];
    __syncthreads();
    const int other = (warp & -warps) + (member & (warps - 1));
    sums[0] = of_warps[0][other], sums[1] = of_warps[1][other];
    sum_lanes(warps);
  }
  if (team >= p.teams || member >= group_channels) return;

  const double mean = sums[0] * p.inverse_count, spread = sums[1] * p.inverse_count - mean * mean;
  const double inverse_deviation = rsqrt((spread < 0 ? 0 : spread) + p.eps);
  for (int c = first + member; c < first + group_channels; c += size) {
    const auto* gamma = static_cast<const Gamma*>(p.gamma) + int64_t{c} * p.gamma_stride;
    const auto* beta = static_cast<const Beta*>(p.beta) + int64_t{c} * p.beta_stride;
    const float scale = (p.gamma ? Acc<Gamma>(*gamma) : 1) * inverse_deviation;
    // With the scale as it is stored, its rounding does not leave a part of a large mean behind.
    const float shift = (p.beta ? Acc<Beta>(*beta) : 0) - mean * scale;
    p.scale[int64_t{image} * p.channels + c] = scale;
    p.shift[int64_t{image} * p.channels + c] = shift;
  }
}

}  // namespace fusedconv::group_norm
