// StyleGAN3's filtered_lrelu: bias, upsampling, leaky ReLU, gain, clamp and downsampling. With the
// filters exchanged and saved slopes in place of the activation, it is also its own gradient.
//
// A block takes a tile that is 128 upsampled columns wide, in a few groups of planes one after
// another. A group is one plane, or the channels that fill 16 bytes of a channels-last pixel. The
// kernel reads the input once plus the tiles' halos, and writes the output once. Of the upsampled
// image only the slopes reach global memory.
#pragma once

#include "fusedconv/filtered_lrelu/scalar.cuh"
#include "fusedconv/filtered_lrelu/tensor_cores.cuh"

namespace fusedconv {

template <class S, template <class> class Arithmetic, int SharedBytes>
__global__ void __launch_bounds__(Arithmetic<S>::kThreads, Arithmetic<S>::kBlocksAtOnce)
    filtered_lrelu_kernel(const __grid_constant__ filtered::Params p) {
  using namespace filtered;
  using T = typename S::T;
  constexpr int kThreads = Arithmetic<S>::kThreads;
  struct Shared {
    typename Arithmetic<S>::Memory memory;
    alignas(16) typename Arithmetic<S>::Stored planes[S::kPlanes * S::kPlaneSize];
  };
  static_assert(sizeof(Shared) == SharedBytes);
  extern __shared__ uint4 dynamic_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_memory);

  int across, down;
  const int set = p.tiles_down.divide_small(p.tiles_across.divide_small(blockIdx.x, across), down);
  const Tile tile = tile_at<S>(p, down, across);
  const Arithmetic<S> arithmetic(p, shared.memory);
  const bool x_in_pairs = p.x_in_pairs && reinterpret_cast<uintptr_t>(p.x) % (2 * sizeof(T)) == 0;

  const int end = min((set + 1) * p.groups_in_block, p.groups);
#pragma unroll 1
  for (int group = set * p.groups_in_block; group < end; ++group) {
    int in_image;
    const int image = p.groups_in_image.divide_small(group, in_image);
    const Plane<T> first{p, image, in_image * S::kPlanes};
    const int planes = S::kPlanes == 1 ? 1 : min(p.channels - first.channel, S::kPlanes);
    if (S::kPlanes == 1 && x_in_pairs) {
      load_planes<S, kThreads, true>(first, planes, tile, shared.planes);
    } else {
      load_planes<S, kThreads, false>(first, planes, tile, shared.planes);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < planes; ++i) {
      auto* const values = shared.planes + i * S::kPlaneSize;
      arithmetic.first_half(Plane<T>{p, image, first.channel + i}, tile, values);
      __syncthreads();
      arithmetic.second_half(tile, values);
      __syncthreads();
    }
    if (S::kPlanes == 1 && p.y_in_pairs) {
      store_planes<S, kThreads, true>(first, planes, tile, shared.planes);
    } else {
      store_planes<S, kThreads, false>(first, planes, tile, shared.planes);
    }
    __syncthreads();
  }
}

}  // namespace fusedconv
