// A convolution of many pixels as a matrix product, with the layers around it.
//
// A tile is 128 pixels by 64, 128 or 256 filters, and each of two warpgroups owns half of its
// pixels. One more thread feeds them through a ring of 16 KB slots. A shortcut convolution is more
// steps of the same sum, so it is never written. With a next 1x1 convolution a block takes all the
// filters of its pixels in turn, and each finished tile is that layer's operand straight from
// registers, so y is never read back. Device memory sees every tensor once. For a batch norm it can
// sum y's moments on their way out. A residual and a mask come through the ring like the operands.
//
// Long sums run at the GPU's power limit. Sharing the weights' loads between two blocks does not
// make them faster.

#pragma once

#include "fusedconv/hopper/moments.cuh"
#include "fusedconv/hopper/ring.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::hopper {

constexpr int kPixels = 128;
constexpr int kConsumerWarps = 8, kWarpRows = 16;
constexpr int kThreads = 3 * kWarpgroup;
constexpr int kStagedBytes = kWarpRows * kRowBytes;  // Each warp has two of these for its stores.
constexpr int kStagingAt = kSlots * kSlotBytes;
constexpr int kBarriersAt = kStagingAt + 2 * kConsumerWarps * kStagedBytes;
constexpr int kSharedBytes = kBarriersAt + Ring::kBarriers * 8 + kSwizzleSpan;

constexpr int kStepsToFetchMask = 12;        // Much earlier, it competes with the tile's pixels.

// kScaled stores late too, and takes a scale or a mask that is no gate.
enum class Variant { kPlain, kSummed, kLate, kScaled };

struct Params {
  ImplicitGemm gemms[2];
  Tiles residual, mask, y, next_weight, next_y;
  Operands operands;
  int pixels, filters, items;
  Divisor items_per_row;
  bool relu, next_relu, from_start, has_byte_mask;

  __device__ int steps() const { return gemms[0].steps + gemms[1].steps; }
};

// Calls visit(pixel, first filter, end of the filters) for each of this block's items.
template <int Filters, int Next, class Visit>
__device__ __forceinline__ void for_each_item(const Params& p, Visit&& visit) {
  for (int item = blockIdx.x; item < p.items; item += gridDim.x) {
    int column;
    const int row = p.items_per_row.divide_small(p.from_start ? item : p.items - 1 - item, column);
    visit(row * kPixels, column * Filters, Next ? p.filters : (column + 1) * Filters);
  }
}

// Calls visit(column of p.mask) for each slot that a tile's mask takes. Bytes travel in pairs.
template <int Filters, class Visit>
__device__ __forceinline__ void for_each_mask_slot(const Params& p, int filter, Visit&& visit) {
  if (!p.operands.mask) return;
  const int end = (filter + Filters) >> p.has_byte_mask;
  for (int column = filter >> p.has_byte_mask; column < end; column += kDepth) visit(column);
}

template <int Filters, int Next, bool Scaled>
__device__ __forceinline__ void produce(const Params& p, Ring ring) {
  const auto fill_weight = [&](auto parts, const Tiles& weight, int channel, int filter) {
#pragma unroll
    for (int i = 0; i < parts.kCount; ++i)
      ring.fill(weight, parts.kRows, channel, filter + i * kSlotRows);
  };
  for_each_item<Filters, Next>(p, [&](int pixel, int filter, int end) {
    for (; filter < end; filter += Filters) {
#pragma unroll
      for (const ImplicitGemm& gemm : p.gemms) {
        ImplicitGemm::Place at = gemm.place_of(0, pixel);
        for (int step = 0; step < gemm.steps; ++step, gemm.advance(at)) {
          if (Scaled && step == gemm.steps - kStepsToFetchMask)
            for_each_mask_slot<Filters>(p, filter, [&](int c) { p.mask.prefetch_to_l2(c, pixel); });
          const bool is_weight_first = ring.is_weight_first<Filters>();
          if (is_weight_first) fill_weight(Parts<Filters>{}, gemm.weight, step * kDepth, filter);
          ring.fill(kPixels, [&](uint32_t to, Barrier done) { gemm.load_x(to, done, at); });
          if (!is_weight_first) fill_weight(Parts<Filters>{}, gemm.weight, step * kDepth, filter);
        }
      }
      for (int channel = filter; channel < filter + Filters; channel += kDepth) {
        if (p.operands.residual) ring.fill(p.residual, kPixels, channel, pixel);
        if (Next == 0 && !Scaled && p.operands.mask) ring.fill(p.mask, kPixels, channel, pixel);
      }
      if constexpr (Scaled)
        for_each_mask_slot<Filters>(p, filter,
                                    [&](int c) { ring.fill(p.mask, kPixels, c, pixel); });
      for (int channel = filter; Next && channel < filter + Filters; channel += kDepth)
        fill_weight(Parts<Next>{}, p.next_weight, channel, 0);
    }
  });
}

template <class T>
class Consumer {
 public:
  __device__ Consumer(Ring ring, uint32_t base, int warp)
      : ring_(ring), top_(warp * kWarpRows), staged_(base + kStagingAt + 2 * warp * kStagedBytes) {}

  template <int N>
  static __device__ __forceinline__ void start(float (&sums)[N], const void* bias, int filter) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const auto pair = pair_for(i, bias, filter);
      sums[i] = sums[i + 2] = pair[0];
      sums[i + 1] = sums[i + 3] = pair[1];
    }
    pin(sums);
  }

  // Calls meanwhile() once a step, while the tensor cores are busy.
  template <int N, class Work>
  __device__ __forceinline__ void convolve(float (&sums)[N], int steps, Work&& meanwhile) {
    constexpr int kSlotsPerStep = 1 + Parts<2 * N>::kCount;
    for (int step = 0; step < steps; ++step) {
      const bool is_weight_first = ring_.is_weight_first<2 * N>();
      uint32_t slots[kSlotsPerStep];
#pragma unroll
      for (uint32_t& slot : slots) slot = ring_.take();
      const uint32_t pixels = is_weight_first ? slots[kSlotsPerStep - 1] : slots[0];
      const uint64_t x = describe_rows(pixels + top_ / 64 * 64 * kRowBytes);
      const uint64_t weight = describe_rows(is_weight_first ? slots[0] : slots[1]);
      begin_products();
#pragma unroll
      for (int k = 0; k < kStepsPerRow; ++k)
        wgmma<T, 2 * N>(sums, x + k * kNextStep, weight + k * kNextStep);
      commit_products();
      await_products<1>();
      if (step > 0) ring_.release(kSlotsPerStep);
      meanwhile();
    }
    await_products<0>();
    pin(sums);
    ring_.release(kSlotsPerStep);
  }

  template <int N, int Count>
  __device__ __forceinline__ void convolve_next(float (&sums)[N], Fragment (&y)[Count]) {
    pin(y);
#pragma unroll
    for (int i = 0; i < Count; i += kStepsPerRow) wgmma_with_next_weight(sums, y + i);
    await_products<0>();
    pin(sums);
    pin(y);
    ring_.release(Count / kStepsPerRow * Parts<2 * N>::kCount);
  }

  // Does all but the ReLU to a tile's sums. With a scale they began without the bias.
  template <int N>
  __device__ __forceinline__ void scale_and_mask(float (&sums)[N], const Params& p, int filter) {
    const Operands& o = p.operands;
    if (o.scale && o.bias) {  // Apart from the next case, its loads need no test each.
      scale_and_add(sums, o.scale, o.bias, filter);
    } else if (o.scale) {
      scale_and_add(sums, o.scale, nullptr, filter);
    }
    if (o.residual) {
#pragma unroll
      for (int i = 0; i < N; i += kDepth / 2) add_slot(sums + i);
    }
    if (o.mask && p.has_byte_mask) {
#pragma unroll
      for (int i = 0; i < N; i += kDepth) multiply_by_slot_of_bytes(sums + i);
    } else if (o.mask) {
#pragma unroll
      for (int i = 0; i < N; i += kDepth / 2)
        read_slot([&](int k, Fragment f) { multiply_by_fragment<T>(sums + i + 8 * k, f); });
    }
  }

  // Turns the sums of 64 channels into results.
  __device__ __forceinline__ void finish(float* sums, Fragment* y, bool residual, bool relu,
                                         bool gate) {
    if (residual) add_slot(sums);
#pragma unroll
    for (int k = 0; k < kStepsPerRow; ++k)
      y[k] = round_fragment<T>(sums + 8 * k, floor_of<T>(relu));
    if (gate) read_slot([&](int k, Fragment f) { apply_gate<T>(y[k], f); });
  }

  // Returns where the rows lie in shared memory until the store after the next.
  __device__ __forceinline__ uint32_t store(const Tiles& to, const Fragment* y, int channel,
                                            int pixel) {
    if (is_elected()) await_stores<1>();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kStepsPerRow; ++k) store_fragment<false>(row_of(staged_ + turn_, k), y[k]);
    settle_shared_memory();
    __syncwarp();
    if (is_elected()) to.store(staged_ + turn_, channel, pixel + top_);
    turn_ ^= kStagedBytes;
    return staged_ + (turn_ ^ kStagedBytes);
  }

  __device__ int rows_among(int pixels) const { return min(pixels - top_, kWarpRows); }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ uint32_t row_of(uint32_t tile, int k) {
    return swizzled(tile, lane() % 16, 2 * k + lane() / 16);
  }

  // The two values of a vector for this thread's sums `i` to `i + 3`. Zeros if there is no vector.
  static __device__ __forceinline__ Pack<float, 2> pair_for(int i, const void* vector, int first) {
    const auto* pairs = static_cast<const uint32_t*>(vector) + first / 2 + threadIdx.x % 4;
    return convert<float>(bit_cast<Pack<T, 2>>(vector ? pairs[i] : 0));
  }

  template <int N>
  static __device__ __forceinline__ void scale_and_add(float (&sums)[N], const void* scales,
                                                       const void* biases, int filter) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const auto scale = pair_for(i, scales, filter), bias = pair_for(i, biases, filter);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = sums[i + j] * scale[j % 2] + bias[j % 2];
    }
  }

  template <int N>
  __device__ __forceinline__ void wgmma_with_next_weight(float (&sums)[N], const Fragment* y) {
    using P = Parts<2 * N>;
    uint64_t weights[P::kCount];
#pragma unroll
    for (uint64_t& weight : weights) weight = describe_rows(ring_.take());
    begin_products();
#pragma unroll
    for (int k = 0; k < kStepsPerRow; ++k) {
#pragma unroll
      for (int i = 0; i < P::kCount; ++i)
        wgmma<T, P::kRows>(sums + i * kSlotRows / 2, y[k], weights[i] + k * kNextStep);
    }
    commit_products();
  }

  // Calls use() with this warp's rows of the next slot.
  template <class Use>
  __device__ __forceinline__ void with_slot(Use&& use) {
    use(ring_.take() + top_ * kRowBytes);
    settle_shared_memory();
    ring_.release(1);
  }

  template <class Use>
  __device__ __forceinline__ void read_slot(Use&& use) {
    with_slot([&](uint32_t tile) {
#pragma unroll
      for (int k = 0; k < kStepsPerRow; ++k) use(k, load_fragment<false>(row_of(tile, k)));
    });
  }

  __device__ __forceinline__ void add_slot(float* sums) {
    read_slot([&](int k, Fragment f) { add_fragment<T>(sums + 8 * k, f); });
  }

  // Such a slot holds 128 channels.
  __device__ __forceinline__ void multiply_by_slot_of_bytes(float* sums) {
    with_slot([&](uint32_t tile) {
#pragma unroll
      for (int i = 0; i < kDepth; i += 2) {
        const uint32_t piece = swizzled(tile, lane() / 4 + i / 2 % 2 * 8, i / 8);
        multiply_by_bytes(sums + i,
                          *shared_pointer<uint16_t>(piece + i / 4 % 2 * 8 + lane() % 4 * 2));
      }
    });
  }

  Ring ring_;
  int top_;
  uint32_t staged_, turn_ = 0;
};

// A finished tile waits in registers, and leaves 64 channels at a time during the first steps of
// the next one. Unless it is Scaled, its sum must have at least Filters / 64 steps.
template <class T, int Filters, bool Scaled>
__device__ __forceinline__ void consume_storing_late(const Params& p, Consumer<T> warp) {
  const Operands& o = p.operands;
  Fragment y[Filters / 16];
  int y_pixel = 0, y_filter = 0, stored = Filters;
  const auto store = [&](int channels) {
    if (stored == Filters) return;
#pragma unroll
    for (int c = 0; c < Filters; c += kDepth) {
      if (stored <= c && c < stored + channels) warp.store(p.y, y + c / 16, y_filter + c, y_pixel);
    }
    stored += channels;
  };
  for_each_item<Filters, 0>(p, [&](int pixel, int filter, int) {
    float sums[Filters / 2];
    warp.start(sums, Scaled && o.scale ? nullptr : o.bias, filter);
    warp.convolve(sums, p.steps(), [&] { store(kDepth); });
    if constexpr (Scaled) {
      store(Filters - stored);  // Its sum may be short.
      warp.scale_and_mask(sums, p, filter);
    }
#pragma unroll
    for (int c = 0; c < Filters; c += kDepth)
      warp.finish(sums + c / 2, y + c / 16, !Scaled && o.residual, p.relu, !Scaled && o.mask);
    y_pixel = pixel, y_filter = filter, stored = 0;
  });
  store(Filters);
  await_stores<0>();
}

template <class T, int Filters, int Next, bool Summing>
__device__ __forceinline__ void consume(const Params& p, Consumer<T> warp, uint32_t base) {
  const Operands& o = p.operands;
  Moments<T, Filters, kWarpRows> moments;
  int summed_filter = 0;
  for_each_item<Filters, Next>(p, [&](int pixel, int filter, int end) {
    float next_sums[Next ? Next / 2 : 1];
    if constexpr (Next > 0) warp.start(next_sums, o.next_bias, 0);
    for (; filter < end; filter += Filters) {
      float sums[Filters / 2];
      warp.start(sums, o.bias, filter);
      warp.convolve(sums, p.steps(), [] {});
      Fragment y[Filters / 16];
#pragma unroll
      for (int c = 0; c < Filters; c += kDepth) {
        warp.finish(sums + c / 2, y + c / 16, o.residual, p.relu, Next == 0 && o.mask);
        const uint32_t rows = warp.store(p.y, y + c / 16, filter + c, pixel);
        if constexpr (Summing) moments.add(c, rows, warp.rows_among(p.pixels - pixel));
      }
      summed_filter = filter;
      if constexpr (Next > 0) warp.convolve_next(next_sums, y);
    }
#pragma unroll
    for (int c = 0; c < Next; c += kDepth) {
      Fragment z[kStepsPerRow];
      warp.finish(next_sums + c / 2, z, false, p.next_relu, false);
      warp.store(p.next_y, z, c, pixel);
    }
  });
  await_stores<0>();
  if constexpr (Summing) {
    static_assert(decltype(moments)::kSharedBytes <= 2 * kStagedBytes);
    const int64_t row = p.items_per_row.divide_small(blockIdx.x);
    moments.template store<kConsumerWarps>(
        base + kStagingAt, 2 * kStagedBytes,
        static_cast<double*>(o.moments) + row * p.filters + summed_filter,
        int64_t{p.items_per_row.divide_small(gridDim.x)} * p.filters);
  }
}

template <class T, int Filters, int Next, Variant V>
__global__ void __launch_bounds__(kThreads, 1) wide_conv_kernel(const __grid_constant__ Params p) {
  constexpr bool kScaled = V == Variant::kScaled;
  const uint32_t base = shared_base();
  const int warp = warp_index();
  const Ring ring(base, {base + kBarriersAt});
  if (threadIdx.x < kSlots) ring.init(threadIdx.x, kConsumerWarps);
  if (threadIdx.x == kWarpSize) p.gemms[0].prefetch_maps();
  __syncthreads();
  await_earlier_kernels();
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kConsumerWarps && is_elected()) produce<Filters, Next, kScaled>(p, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if constexpr (V == Variant::kLate || kScaled) {
      consume_storing_late<T, Filters, kScaled>(p, Consumer<T>(ring, base, warp));
    } else {
      consume<T, Filters, Next, V == Variant::kSummed>(p, Consumer<T>(ring, base, warp), base);
    }
  }
}

}  // namespace fusedconv::hopper
