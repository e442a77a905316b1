// The tables of a group or instance norm, with a value for each image and channel. Forward they
// come from moments.cuh's sums, and any kernel's prologue or epilogue applies them. Backward they
// come from the sums of the gradient.
#pragma once

#include "fusedconv/launch.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv::group_norm {

constexpr int kThreads = 256, kInFlight = 4, kMostThreads = 1024;

struct FactorsParameters {
  const double* moments;
  const void *gamma, *beta;  // Optional.
  float *scale, *shift;
  float *mean, *inverse_deviation;  // Both or neither.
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
    if (!p.mean) continue;
    p.mean[int64_t{image} * p.channels + c] = mean;
    p.inverse_deviation[int64_t{image} * p.channels + c] = inverse_deviation;
  }
}

// With g the gradient before the activation, dx = scale * g + factor * x + constant.
struct GradientParameters {
  const float* sums;  // Those of g for all images, and then those of g * (x - mean).
  const float *mean, *inverse_deviation;
  const void* gamma;  // Optional.
  float *factor, *constant, *dgamma, *dbeta;
  float inverse_count;
  int gamma_stride, images, channels;
  Divisor groups, group_channels;
};

// A warp owns one group of one image. The warps after those each own a channel of all images.
template <class Gamma>
__global__ void __launch_bounds__(kThreads) gradient_factors_kernel(const GradientParameters p) {
  const int lane = threadIdx.x % kWarpSize, size = p.group_channels.value;
  const int warp = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int channel = warp - p.images * int(p.groups.value);
  const float* products = p.sums + p.images * p.channels;
  await_earlier_kernels();

  double first = 0, second = 0;
  if (channel >= p.channels) return;
  if (channel >= 0) {
    for (int image = lane; image < p.images; image += kWarpSize) {
      const int at = image * p.channels + channel;
      first += p.sums[at], second += double{products[at]} * p.inverse_deviation[at];
    }
    first = warp_sum(first), second = warp_sum(second);
    if (lane == 0) p.dbeta[channel] = first, p.dgamma[channel] = second;
    return;
  }
  int group;
  p.groups.divide_small(warp, group);
  const int start = warp * size;
  for (int i = lane; i < size; i += kWarpSize) {
    const auto* own =
        static_cast<const Gamma*>(p.gamma) + int64_t{group * size + i} * p.gamma_stride;
    const double gamma = p.gamma ? Acc<Gamma>(*own) : 1;
    first += gamma * p.sums[start + i], second += gamma * products[start + i];
  }
  first = __shfl_sync(~0u, warp_sum(first), 0), second = __shfl_sync(~0u, warp_sum(second), 0);
  const double inverse = p.inverse_deviation[start];
  const float factor = -inverse * inverse * inverse * second * p.inverse_count;
  const float constant = -inverse * first * p.inverse_count - double{factor} * p.mean[start];
  for (int i = lane; i < size; i += kWarpSize)
    p.factor[start + i] = factor, p.constant[start + i] = constant;
}

}  // namespace fusedconv::group_norm
