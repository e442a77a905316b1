// Normalises each pixel of a channels-last map over its channels, before an epilogue.
//
// A team of 1 to 128 neighbouring threads owns a pixel, and each of them holds up to four packs of
// eight channels in registers, a team apart. The variance is taken around the finished mean. Device
// memory sees the input, the operands and the results once.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::layer_norm {

using fused::kLanes;
using fused::Values;

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

struct Geometry {
  const void* x;
  int pitch, channels, pixels;
  float inverse_channels, eps;
  Divisor image_pixels;
};

template <class Epilogue>
struct Parameters {
  Geometry fixed;
  Epilogue epilogue;
};

// The whole block must call this. Each thread gets the sum over its team's lanes.
template <int Team>
__device__ __forceinline__ float team_sum(const Values& lanes, float* of_warps) {
  float sum = 0;
#pragma unroll
  for (int k = 0; k < kLanes; ++k) sum += lanes[k];
#pragma unroll
  for (int bit = 1; bit < Team && bit < kWarpSize; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if constexpr (Team > kWarpSize) {
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int i = 0; i < Team / kWarpSize; ++i)
      sum += of_warps[threadIdx.x / Team * (Team / kWarpSize) + i];
  }
  return sum;
}

// Only a thread's last pack may lie beyond the channels.
template <class T, int Team, int Packs, class Epilogue>
__global__ void __launch_bounds__(kThreads) layer_norm_kernel(const Parameters<Epilogue> p) {
  __shared__ float of_warps[2][kWarps];
  const Geometry& g = p.fixed;
  const int own_pixel = blockIdx.x * (kThreads / Team) + threadIdx.x / Team;
  // A thread with nothing to do repeats another's loads, as it must take part in the sums.
  const int pixel = min(own_pixel, g.pixels - 1);
  const fused::Place place{g.image_pixels.divide_small(pixel), pixel};
  const auto first_of = [&](int i) -> int { return (i * Team + threadIdx.x % Team) * kLanes; };
  const auto is_real = [&](int i) { return i < Packs - 1 || first_of(i) < g.channels; };
  const auto channels = [&](int i) {
    return fused::Channels{is_real(i) ? first_of(i) : 0, g.channels};
  };
  const T* x = static_cast<const T*>(g.x) + int64_t{pixel} * g.pitch;
  await_earlier_kernels();

  Values values[Packs], sums{}, squares{};
  typename Epilogue::Loaded constants[Packs], others[Packs];
#pragma unroll
  for (int i = 0; i < Packs; ++i) {
    values[i] = convert<float>(load_pack<kLanes>(x + channels(i).first));
    others[i] = p.epilogue.load_at(place, channels(i));
  }
#pragma unroll
  for (int i = 0; i < Packs; ++i) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) sums[k] += is_real(i) ? values[i][k] : 0;
  }
  const float sum = team_sum<Team>(sums, of_warps[0]), mean = sum * g.inverse_channels;
  // What rounding took from the mean shows beside a small deviation.
  const float lost = fmaf(-mean, g.channels, sum) * g.inverse_channels;
#pragma unroll
  for (int i = 0; i < Packs; ++i) {
    constants[i] = p.epilogue.load_constants(channels(i));
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      values[i][k] = is_real(i) ? values[i][k] - mean : 0;
      squares[k] += values[i][k] * values[i][k];
    }
  }
  const float scale = rsqrtf(team_sum<Team>(squares, of_warps[1]) * g.inverse_channels + g.eps);
  if (own_pixel >= g.pixels) return;
#pragma unroll
  for (int i = 0; i < Packs; ++i) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) values[i][k] = values[i][k] * scale - lost * scale;
    if (is_real(i)) p.epilogue.finish(values[i], constants[i], others[i], place, channels(i));
  }
}

}  // namespace fusedconv::layer_norm
