// Tiles of channels moved by the tensor memory accelerator, and the barriers that await them.
// Addresses in shared memory are 32-bit offsets.
#pragma once

#include "fusedconv/hopper/conv.cuh"
#include "fusedconv/hopper/mma.cuh"

namespace fusedconv::hopper {

constexpr int kSwizzleSpan = 8 * kRowBytes;  // Tiles start at multiples of this.

__device__ __forceinline__ uint32_t shared_base() {
  extern __shared__ uint8_t dynamic[];
  return (static_cast<uint32_t>(__cvta_generic_to_shared(dynamic)) + kSwizzleSpan - 1) &
         ~(kSwizzleSpan - 1u);
}

template <class T>
__device__ __forceinline__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Completes this thread's reads and writes of shared memory, before the copy engine or the tensor
// cores touch it. A barrier does not: its arrival can overtake a read.
__device__ __forceinline__ void settle_shared_memory() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for all lanes, in a way that the compiler can see.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

// True for one lane of a warp, always the same. Unlike a test of the lane's number, it lets the
// compiler issue copies from uniform registers and without a loop over the lanes.
__device__ __forceinline__ bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  uint32_t address;

  __device__ Barrier operator[](int i) const { return {address + 8 * i}; }

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
    settle_shared_memory();
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Waits until the phase of this parity is over.
  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        "@!over bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A tensor whose innermost dimension is its channels. Loads give zeros beyond its bounds, and
// stores stop there.
struct alignas(64) Tiles {
  uint64_t map[16];  // A tensor map, which the driver encodes.

  __device__ void prefetch_map() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  }

  // clang-format off
  __device__ void prefetch_to_l2(int channel, int row) const {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1,%2}];"
                 :: "l"(&map), "r"(channel), "r"(row) : "memory");
  }
  __device__ void load(uint32_t to, Barrier done, int channel, int row) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(row) : "memory");
  }
  __device__ void load(uint32_t to, Barrier done, int channel, int row, int plane) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(row), "r"(plane) : "memory");
  }
  __device__ void load(uint32_t to, Barrier done, int channel, int4 at) const {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6,%7}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w) : "memory");
  }
  __device__ void load(uint32_t to, Barrier done, int channel, int3 at) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z) : "memory");
  }
  __device__ void load_tap(uint32_t to, Barrier done, int channel, int3 at, uint16_t right, uint16_t down) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "h"(right), "h"(down) : "memory");
  }
  __device__ void store(uint32_t from, int channel, int row) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2,%3}], [%0]; cp.async.bulk.commit_group;"
                 :: "r"(from), "l"(&map), "r"(channel), "r"(row) : "memory");
  }
  __device__ void store(uint32_t from, int channel, int3 at) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0]; cp.async.bulk.commit_group;"
                 :: "r"(from), "l"(&map), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z) : "memory");
  }
  // clang-format on
};

// Waits until all but the latest of this thread's stores have read their shared memory.
template <int Pending>
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// One convolution as a matrix product, whose steps each take 64 channels at one tap.
struct ImplicitGemm {
  Tiles x, weight;
  Source source;
  int steps;
  bool is_pointwise;
  Divisor blocks_per_tap, taps_per_row, out_width, out_height;

  __device__ void prefetch_maps() const {
    if (steps == 0) return;
    x.prefetch_map();
    weight.prefetch_map();
  }

  // Where a step reads, for the tile that starts at `pixel`.
  struct Place {
    int pixel;
    int3 corner;
    int channel, right, down;
  };

  __device__ __forceinline__ Place place_of(int step, int pixel) const {
    if (is_pointwise) return {pixel, {}, step * kDepth, 0, 0};
    int block, right, column, row;
    const int down = taps_per_row.divide_small(blocks_per_tap.divide_small(step, block), right);
    const int image = out_height.divide_small(out_width.divide_small(pixel, column), row);
    const int3 corner{column * source.stride[1] - source.padding[1],
                      row * source.stride[0] - source.padding[0], image};
    return {pixel, corner, block * kDepth, right, down};
  }

  // To the next step. One thread cannot keep up with the products if it divides for each.
  __device__ __forceinline__ void advance(Place& at) const {
    if ((at.channel += kDepth) < source.channels) return;
    at.channel = 0;
    if (++at.right < source.kernel[1]) return;
    at.right = 0;
    ++at.down;
  }

  __device__ __forceinline__ void load_x(uint32_t to, Barrier done, const Place& at) const {
    if (is_pointwise) return x.load(to, done, at.channel, at.pixel);
    x.load_tap(to, done, at.channel, at.corner, at.right * source.dilation[1],
               at.down * source.dilation[0]);
  }
};

}  // namespace fusedconv::hopper
