// Normalises each pixel of a channels-last map over its channels, before an epilogue. And the
// gradient of that.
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

struct GradientGeometry {
  const void *dy, *x;
  void* dx;
  double* sums;  // For each block and channel: those for gamma, and then those for beta.
  int dy_pitch, x_pitch, channels, pixels;
  float inverse_channels, eps;
};

template <class Scaling>
struct GradientParameters {
  GradientGeometry fixed;
  Scaling scaling;  // Multiplies by gamma.
};

// The blocks share the pixels in turns, and a thread sums its channels' terms over all its turns.
// It takes the statistics from x again, so device memory sees dy, x and dx once, and nothing else.
template <class T, int Team, int Packs, class Scaling>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2)
    gradient_kernel(const __grid_constant__ GradientParameters<Scaling> p) {
  constexpr int kTeams = kThreads / Team;
  __shared__ float of_warps[4][kWarps];
  __shared__ Values of_threads[kThreads];
  const GradientGeometry& g = p.fixed;
  const auto first_of = [&](int i) -> int { return (i * Team + threadIdx.x % Team) * kLanes; };
  const auto is_real = [&](int i) { return i < Packs - 1 || first_of(i) < g.channels; };
  const auto channel = [&](int i) { return is_real(i) ? first_of(i) : 0; };
  await_earlier_kernels();

  Values totals[2][Packs] = {};
#pragma unroll 1
  for (int start = blockIdx.x * kTeams; start < g.pixels; start += gridDim.x * kTeams) {
    const bool has_pixel = start + threadIdx.x / Team < g.pixels;
    const int64_t pixel = min(start + int(threadIdx.x) / Team, g.pixels - 1);
    Values x[Packs], dy[Packs], sums{}, squares{}, plain{}, products{};
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const auto read = [&](const void* from, int pitch) {
        const T* own = static_cast<const T*>(from) + pixel * pitch + channel(i);
        return convert<float>(load_pack<kLanes>(own));
      };
      x[i] = read(g.x, g.x_pitch), dy[i] = read(g.dy, g.dy_pitch);
    }
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      if (is_real(i)) sums += x[i];
    }
    const float sum = team_sum<Team>(sums, of_warps[0]), mean = sum * g.inverse_channels;
    const float lost = fmaf(-mean, g.channels, sum) * g.inverse_channels;
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        x[i][k] = x[i][k] - mean - lost;
        squares[k] += is_real(i) ? x[i][k] * x[i][k] : 0;
      }
    }
    const float scale = rsqrtf(team_sum<Team>(squares, of_warps[1]) * g.inverse_channels + g.eps);
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      if (!is_real(i)) continue;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        x[i][k] *= scale;
        if (has_pixel) totals[0][i][k] += dy[i][k] * x[i][k], totals[1][i][k] += dy[i][k];
      }
      dy[i] = p.scaling.transform(dy[i], p.scaling.load_constants({channel(i), g.channels}), {});
      plain += dy[i];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) products[k] += dy[i][k] * x[i][k];
    }
    const float constant = team_sum<Team>(plain, of_warps[2]) * g.inverse_channels;
    const float factor = team_sum<Team>(products, of_warps[3]) * g.inverse_channels;
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) dy[i][k] = (dy[i][k] - constant - x[i][k] * factor) * scale;
      if (has_pixel && is_real(i))
        store_pack(static_cast<T*>(g.dx) + pixel * g.channels + channel(i), convert<T>(dy[i]));
    }
  }

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    double* to = g.sums + (int64_t{which} * gridDim.x + blockIdx.x) * g.channels;
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      __syncthreads();
      of_threads[threadIdx.x] = totals[which][i];
      __syncthreads();
      for (int column = threadIdx.x; column < Team * kLanes; column += kThreads) {
        float total = 0;
        for (int team = 0; team < kTeams; ++team)
          total += reinterpret_cast<const float*>(of_threads)[team * Team * kLanes + column];
        if (i * Team * kLanes + column < g.channels) to[i * Team * kLanes + column] = total;
      }
    }
  }
}

}  // namespace fusedconv::layer_norm
