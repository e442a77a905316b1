// A 1 x 1 convolution and the depthwise one after it, without the tensor between them.
//
// The tile, and what each thread owns, are those of depthwise.cuh. The block copies all channels of
// x under the tile's input. Each warp makes its own octet of that input from them, halo included,
// with its filters in registers, and rounds it as if it had been stored. Device memory sees x and
// the results once, and L2 gives x again to each block that has other channels.
#pragma once

#include "fusedconv/depthwise.cuh"

namespace fusedconv::depthwise {

// An expression's constants for 4 pixels of 2 channels, which is what products leave in a thread.
template <class Function, class Operands, class Results, int Numbers>
__device__ __forceinline__ auto constants_of_pair(
    const fused::Expression<Function, Operands, Results, Numbers>& expression, int channel) {
  typename fused::Expression<Function, Operands, Results, Numbers>::Loaded loaded;
  Operands::for_each([&](auto operand, int k) {
    using T = typename decltype(operand)::Type;
    static_assert(operand.kExtent <= fused::Per::kChannel);
    const T* from = static_cast<const T*>(expression.operands[k]);
    Pack<T, fused::kLanes> pack;
#pragma unroll
    for (int i = 0; i < fused::kLanes; ++i)
      pack[i] = from[operand.kExtent == fused::Per::kTensor ? 0 : channel + i % 2];
    memcpy(loaded.words[k], &pack, sizeof(pack));
  });
  return loaded;
}

// The input as it is made from x, which has `Depth` octets.
template <class Tile, int Depth, class Activation>
struct Expanded {
  using T = typename Tile::Type;
  static constexpr int kCellsAtOnce = 32, kPitch = Depth | 1;
  static constexpr int kCells = ceil_div(Tile::kCells, kCellsAtOnce) * kCellsAtOnce;

  const Tile& tile;
  const Fixed& p;
  const Activation& activation;
  Chunk* x = tile.shared + Tile::kEnd;
  uint32_t* masks = reinterpret_cast<uint32_t*>(x + kCells * kPitch);  // Zero for the padding.
  uint32_t filters[Depth];
  typename Activation::Loaded constants;

  __device__ __forceinline__ Expanded(const Tile& tile, const Fixed& p, const uint32_t* weight,
                                      const Activation& activation)
      : tile(tile), p(p), activation(activation) {
    const int first = min(int(blockIdx.x) * Tile::kOctets + tile.warp, p.octets - 1) * kOctet;
#pragma unroll
    for (int i = 0; i < Depth; ++i)
      filters[i] = weight[((first + tile.lane / 4) * Depth + i) * 4 + tile.lane % 4];
    constants = constants_of_pair(activation, first + tile.lane % 4 * 2);
  }

  __device__ __forceinline__ void fetch(Panel at) const {
#pragma unroll 1
    for (int octet = tile.octet; octet < Depth; octet += Tile::kOctets) {
      tile.for_each_cell(p, at, [&](int cell, const Chunk* pixel, bool is_inside) {
        start_copy(x + cell * kPitch + octet, pixel + octet, is_inside);
      });
    }
    if (tile.octet != 0) return;
    tile.for_each_cell(p, at,
                       [&](int cell, auto, bool is_inside) { masks[cell] = is_inside ? ~0u : 0; });
  }

  // Of 16 cells. Those past the tile's last hold anything, which stays in their own rows.
  __device__ __forceinline__ warp_mma::Sums multiply(int first) const {
    const Chunk* row = x + (first + tile.lane % 16) * kPitch;
    warp_mma::Sums sums = {};
#pragma unroll
    for (int i = 0; i + 1 < Depth; i += 2) {
      const auto pixels = warp_mma::load<4>(row + i + tile.lane / 16);
      warp_mma::add_product<T>(sums, pixels, filters[i], filters[i + 1]);
    }
    if (Depth % 2)
      warp_mma::add_product<T>(sums, warp_mma::load<2>(row + Depth - 1), filters[Depth - 1]);
    return sums;
  }

  __device__ __forceinline__ fused::Values products(int first) const {
    return bit_cast<fused::Values>(
        Pack<warp_mma::Sums, 2>{{multiply(first), multiply(first + 16)}});
  }

  __device__ __forceinline__ void store(int first, const fused::Values& products) const {
    auto pairs = bit_cast<Chunk>(convert<T>(activation.transform(products, constants, {})));
    const int cell = first + tile.lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] &= masks[cell + 8 * i];
    Chunk* to = tile.shared + cell * Tile::kCellPitch + tile.warp;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + kCellsAtOnce <= Tile::kCells || cell + 8 * i < Tile::kCells)
        to[8 * i * Tile::kCellPitch][tile.lane % 4] = pairs[i];
    }
  }

  // The next products are under way while the activation takes these.
  __device__ __forceinline__ void complete() const {
    constexpr int kLast = kCells - kCellsAtOnce;
    fused::Values next = products(0);
#pragma unroll 1
    for (int first = 0; first < kLast; first += kCellsAtOnce) {
      const fused::Values now = next;
      next = products(first + kCellsAtOnce);
      store(first, now);
    }
    store(kLast, next);
    __syncwarp();
  }
};

template <class Activation, class Epilogue>
struct ExpansionParameters {
  Fixed fixed;
  const uint32_t* filters;
  Activation activation;
  Epilogue epilogue;
};

template <class Tile, int Resident, class Moments, int Depth, class Activation, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Resident)
    expansion_kernel(const __grid_constant__ ExpansionParameters<Activation, Epilogue> p) {
  extern __shared__ Chunk chunks[];
  const Tile tile = {chunks};
  await_earlier_kernels();
  const Expanded<Tile, Depth, Activation> source(tile, p.fixed, p.filters, p.activation);
  walk<Moments>(tile, p.fixed, source, p.epilogue);
}

}  // namespace fusedconv::depthwise
