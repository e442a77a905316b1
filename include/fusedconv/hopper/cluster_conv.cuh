// A convolution of few pixels, whose time is all latency.
//
// A tile is 64 pixels by 64 filters. A cluster of up to eight blocks shares its sum: each takes
// some of the steps, and then sends every block of the cluster the rows that it finishes, through
// shared memory and in a fixed order. The weights are fetched into L2 while the kernel before is
// running.

#pragma once

#include "fusedconv/hopper/copies.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::hopper {

constexpr int kSide = 64;
constexpr int kStages = 5, kTileBytes = kSide * kRowBytes;
constexpr int kPitch =
    kSide + 8;  // Floats in a row of partial sums, padded against bank conflicts.
constexpr int kPartialsAt = kStages * 2 * kTileBytes;
constexpr int kBarriersAt = kPartialsAt + kSide * kPitch * 4;
constexpr int kSharedBytes = kBarriersAt + kStages * 8 + kSwizzleSpan;

struct Params {
  ImplicitGemm gemms[2];
  Operands operands;
  int pixels, residual_pitch, y_pitch;
  bool relu;
};

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ float* in_block(float* own, int rank) {
  float* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(rank));
  return theirs;
}

template <class T, int Blocks>
__global__ void __launch_bounds__(kWarpgroup)
    cluster_conv_kernel(const __grid_constant__ Params p) {
  const uint32_t base = shared_base();
  const Barrier full{base + kBarriersAt};
  const int rank = blockIdx.x % Blocks, pixel = blockIdx.x / Blocks * kSide;
  const int filter = blockIdx.y * kSide, warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int total = p.gemms[0].steps + p.gemms[1].steps;
  const int first = total * rank / Blocks, steps = total * (rank + 1) / Blocks - first;

  const auto with_gemm = [&](int step, auto&& use) {
    const int in_shortcut = first + step - p.gemms[0].steps;
    in_shortcut < 0 ? use(p.gemms[0], first + step) : use(p.gemms[1], in_shortcut);
  };
  const auto load = [&](int step) {
    with_gemm(step, [&](const ImplicitGemm& gemm, int index) {
      const uint32_t stage = base + step % kStages * 2 * kTileBytes;
      const Barrier done = full[step % kStages];
      done.arrive_expecting(2 * kTileBytes);
      gemm.load_x(stage, done, gemm.place_of(index, pixel));
      gemm.weight.load(stage + kTileBytes, done, index * kDepth, filter);
    });
  };

  if (threadIdx.x < kStages) full[threadIdx.x].init(1);
  if (warp == 1 && is_elected()) {
    p.gemms[0].prefetch_maps();
    p.gemms[1].prefetch_maps();
    for (int step = 0; pixel == 0 && step < steps; ++step) {
      with_gemm(step,
                [&](const ImplicitGemm& t, int i) { t.weight.prefetch_to_l2(i * kDepth, filter); });
    }
  }
  // Also tells that the others have started, and their shared memory may be written.
  Blocks > 1 ? sync_cluster() : __syncthreads();
  await_earlier_kernels();
  if (is_elected()) {
    for (int step = warp; step < min(steps, kStages); step += 4) load(step);
  }

  // A thread finishes four filters of every eighth row of this block's share.
  constexpr int kShare = kSide / Blocks, kRounds = kShare / 8;
  const int row = threadIdx.x / 16, column = threadIdx.x % 16 * 4;
  const int top = pixel + rank * kShare + row;
  const auto offset = [&](int round, int pitch) {
    return int64_t{top + 8 * round} * pitch + filter + column;
  };
  const auto fetch = [](const void* data, int64_t at, bool inside) {
    return data && inside ? load_pack<4>(static_cast<const T*>(data) + at) : Pack<T, 4>{};
  };
  const Pack<T, 4> bias = fetch(p.operands.bias, filter + column, true);
  Pack<T, 4> residuals[kRounds];
#pragma unroll
  for (int r = 0; r < kRounds; ++r)
    residuals[r] = fetch(p.operands.residual, offset(r, p.residual_pitch), top + 8 * r < p.pixels);

  float sums[kSide / 2] = {};
  pin(sums);
  for (int step = 0; step < steps; ++step) {
    const uint32_t stage = base + step % kStages * 2 * kTileBytes;
    full[step % kStages].wait(step / kStages % 2);
    begin_products();
#pragma unroll
    for (int k = 0; k < kStepsPerRow; ++k) {
      wgmma<T, kSide>(sums, describe_rows(stage) + k * kNextStep,
                      describe_rows(stage + kTileBytes) + k * kNextStep);
    }
    commit_products();
    await_products<1>();
    if (step > 0 && step - 1 + kStages < steps) {
      __syncthreads();
      if (warp == 0 && is_elected()) load(step - 1 + kStages);
    }
  }
  await_products<0>();
  pin(sums);

  float* partials = shared_pointer<float>(base + kPartialsAt);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int mine = warp * 16 + 8 * half + lane / 4;
    float* to = Blocks > 1 ? in_block(partials, mine / kShare) : partials;
    to += (rank * kShare + mine % kShare) * kPitch + lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < kSide / 8; ++j)
      store_pack(to + 8 * j, Pack<float, 2>{sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]});
  }
  Blocks > 1 ? sync_cluster() : __syncthreads();

#pragma unroll
  for (int r = 0; r < kRounds; ++r) {
    auto total = convert<float>(bias);
    total += convert<float>(residuals[r]);
#pragma unroll
    for (int b = 0; b < Blocks; ++b)
      total += load_pack<4>(partials + (b * kShare + row + 8 * r) * kPitch + column);
    const uint32_t floor = floor_of<T>(p.relu);
    const uint2 result{larger<T>(round_pair<T>(total[0], total[1]), floor),
                       larger<T>(round_pair<T>(total[2], total[3]), floor)};
    if (top + 8 * r < p.pixels)
      *reinterpret_cast<uint2*>(static_cast<T*>(p.operands.y) + offset(r, p.y_pitch)) = result;
  }
}

}  // namespace fusedconv::hopper
