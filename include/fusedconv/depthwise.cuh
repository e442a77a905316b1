// A depthwise convolution, or one with groups of up to 32 channels, on tensor cores.
//
// A tile is 16 columns by some rows, as in panels.cuh, by some octets of 8 channels. A block keeps
// its channels, and walks down strips of tiles.
//
// A warp owns an octet, and holds each tap in a register as a diagonal 8 x 8 matrix. Seven eighths
// of the products are zero, but a 7 x 7 window takes 7 instructions an output in place of 49, and
// nothing is converted. Those zeros make a NaN of an Inf or NaN in another channel, so a sum that
// is NaN is taken again, term by term. A group of several octets has a full matrix for each.
//
// The sums cross shared memory in fp32. A thread then finishes 8 channels of every other pixel in
// a column, while the next tile arrives. Device memory sees x and the results once, and the halos
// come from L2. For the moments, a block writes a part for each strip's panel, or just one if it
// sums the batch.
//
// A data gradient is the same convolution with the taps mirrored. With stride 2 its input is spread
// out, with a zero between any two pixels. Those zeros are never in memory: their rows are skipped,
// and their columns are made in registers.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"
#include "fusedconv/panels.cuh"
#include "fusedconv/warp_mma.cuh"

namespace fusedconv::depthwise {

struct Fixed {
  const Chunk* x;
  const Chunk* weight;
  double* moments;
  int pitch;  // Of x, in chunks.
  int octets, images, strips;
  Axis rows, columns;
  int parts;  // Of the moments, in all images.
};

// A thread's share of each channel's sum, and with two powers of its sum of squares. Those are
// taken around its first value, so that a large mean does not cancel. In float64 it no longer can.
// The terms of a pair are summed as they are.
template <int Powers, bool SumsBatch>
struct Moments {
  static constexpr int kPowers = Powers;
  static constexpr bool kSumsBatch = SumsBatch;

  fused::Values pivot = {}, first = {}, second = {};
  int count = 0;

  template <bool IsPair>
  __device__ __forceinline__ void add(const fused::Terms& terms) {
    fused::Values values = terms.first;
    if constexpr (IsPair) {
      second += terms.second;
    } else if constexpr (Powers > 1) {
      if (count++ == 0) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) pivot[i] = fabsf(values[i]) <= 3e38f ? values[i] : 0;
      }
      values -= pivot;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) second[i] += values[i] * values[i];
    }
    first += values;
  }

  __device__ __forceinline__ auto share(int power) const {
    if constexpr (Powers > 1) {
      Pack<double, kOctet> sums;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const double around = pivot[i], total = first[i] + count * around;
        sums[i] = power == 0 ? total : second[i] + around * (first[i] + total);
      }
      return sums;
    } else {
      return first;
    }
  }
};

template <class T, class W, int Octets, int Rows, int Panels>
struct Tile {
  using Type = T;
  using Input = Cells<W, Rows, Panels>;
  static constexpr int kOctets = Octets, kRows = Rows, kThreads = Octets * kWarpSize;
  static constexpr int kTaps = W::kHeight * W::kWidth, kInGroup = ceil_div(W::kGroupSize, kOctet);
  // Each of a group's octets at each column of the window. Only narrow groups' weights are shared.
  static constexpr int kTerms = W::kWidth * kInGroup;
  static constexpr int kOctetsWeights = kInGroup == 1 ? kTaps * W::kGroupSize : 0;
  static_assert(Octets % kInGroup == 0 && !(W::kIsTransposed && kInGroup > 1));
  static constexpr int kPanelWidth = kColumns / Panels, kPanelSlots = kWarpSize / Panels;
  static constexpr int kInRows = Input::kRows, kRowCells = Input::kInRow, kCells = Input::kCount;

  // Shared memory, in chunks. These pitches spread the accesses over the banks.
  static constexpr int kCellPitch = Octets | 1;
  static constexpr int kOctetPitch = Rows * kColumns + (Octets % 2 ? Octets % 8 : 8 / Octets);
  static constexpr int kQuadPitch = Octets * (Rows * kColumns + 8) + 4;
  static constexpr int kSumsAt = kCells * kCellPitch, kWeightsAt = kSumsAt + 2 * kQuadPitch;
  static constexpr int kEnd = kWeightsAt + Octets * kOctetsWeights;

  Chunk* shared;
  // Whose products this thread takes.
  int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  // What it fetches and finishes.
  int octet = threadIdx.x % Octets, panel = threadIdx.x / Octets / kPanelSlots % Panels;
  int slot = threadIdx.x / Octets % kPanelSlots;

  __device__ __forceinline__ Chunk* input(int column) const {
    return shared + Input::first_for(column) * kCellPitch + warp / kInGroup * kInGroup;
  }

  __device__ __forceinline__ float& sum(int octet, int pixel, int channel) const {
    Chunk* quad = shared + kSumsAt + channel / 4 * kQuadPitch + octet * kOctetPitch + pixel;
    return reinterpret_cast<float*>(quad)[channel % 4];
  }

  // What takes a member of its group to a channel of this warp's results.
  __device__ __forceinline__ const T& weight(int channel, int tap, int member) const {
    const T* filters = reinterpret_cast<const T*>(shared + kWeightsAt + warp * kOctetsWeights);
    if constexpr (W::kIsTransposed) {
      const int own = channel % W::kGroupSize, filter = channel - own + member;
      return filters[filter * kOctetsWeights + (kTaps - 1 - tap) * W::kGroupSize + own];
    }
    return filters[channel * kOctetsWeights + tap * W::kGroupSize + member];
  }

  __device__ __forceinline__ Panel locate(const Fixed& p, int strip) const {
    return locate_panel(p, strip * Panels + panel);
  }

  // For this thread's columns.
  template <class Visit>
  __device__ __forceinline__ void for_each_cell(const Fixed& p, Panel at, Visit visit) const {
    Input::template for_each<kPanelSlots>(p, at, panel, slot, visit);
  }

  __device__ __forceinline__ void fetch_weights(const Fixed& p) const {
    const int first = blockIdx.x * Octets, count = min(Octets, p.octets - first) * kOctetsWeights;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads)
      start_copy(shared + kWeightsAt + i, p.weight + first * kOctetsWeights + i, true);
  }

  using Taps = Pack<uint32_t, W::kHeight * kTerms>;

  __device__ __forceinline__ Taps full_taps(const Fixed& p) const {
    const int filter = min(int(blockIdx.x) * Octets + warp, p.octets - 1) * kOctet + lane / 4;
    const Chunk* chunks = p.weight + filter * (W::kHeight * kTerms);
    Taps taps;
#pragma unroll
    for (int i = 0; i < W::kHeight * kTerms; ++i) taps[i] = chunks[i][lane % 4];
    return taps;
  }

  __device__ __forceinline__ Taps diagonal_taps() const {
    const int output = lane / 4, input = lane % 4 * 2;
    Taps taps;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int member = input % W::kGroupSize;
      const T& first = weight(output, i, member);
      if constexpr (W::kGroupSize == 1) {
        taps[i] = first.bits * (output == input ? 1u : output == input + 1 ? 1u << 16 : 0u);
      } else if (output / W::kGroupSize != input / W::kGroupSize) {
        taps[i] = 0;
      } else if constexpr (W::kIsTransposed) {
        taps[i] = first.bits | uint32_t{weight(output, i, member + 1).bits} << 16;
      } else {
        taps[i] = reinterpret_cast<const uint32_t&>(first);
      }
    }
    return taps;
  }

  // What an input row gives to each term.
  struct Row {
    warp_mma::Matrices<4> pairs[kTerms / 2 + 1];
    warp_mma::Matrices<2> last;
  };

  static __device__ __forceinline__ int offset_of(int term) {
    return Input::of(term / kInGroup) * kCellPitch + term % kInGroup;
  }

  __device__ __forceinline__ Row load_row(int index) const {
    const Chunk* cells = input(lane % kColumns) + index * kRowCells * kCellPitch;
    if constexpr (W::kSpreadAcross == 2) return load_spread_row(cells);
    Row row;
#pragma unroll
    for (int i = 0; i < kTerms / 2; ++i) {
      const int to_next = offset_of(2 * i + 1) - offset_of(2 * i);
      row.pairs[i] = warp_mma::load<4>(cells + offset_of(2 * i) + lane / kColumns * to_next);
    }
    if (kTerms % 2) row.last = warp_mma::load<2>(cells + offset_of(kTerms - 1));
    return row;
  }

  // Of two neighbouring taps, a column meets a pixel at one and a zero at the other.
  __device__ __forceinline__ Row load_spread_row(const Chunk* cells) const {
    const uint32_t even = (lane / 4 + W::kLagAcross) % 2 ? 0 : ~0u;
    Row row;
#pragma unroll
    for (int i = 0; i < (W::kWidth + 1) / 2; ++i) {
      const auto pixels = warp_mma::load<2>(cells + i * kCellPitch);
      row.last = {{pixels[0] & even, pixels[1] & even}};
      row.pairs[i] = {{row.last[0], row.last[1], pixels[0] & ~even, pixels[1] & ~even}};
    }
    return row;
  }

  static __device__ __forceinline__ void add_row(warp_mma::Sums& sums, const Row& row,
                                                 const uint32_t* taps) {
#pragma unroll
    for (int i = 0; i < kTerms / 2; ++i)
      warp_mma::add_product<T>(sums, row.pairs[i], taps[2 * i], taps[2 * i + 1]);
    if (kTerms % 2) warp_mma::add_product<T>(sums, row.last, taps[kTerms - 1]);
  }

  // Returns whether any of them is NaN.
  __device__ __forceinline__ bool store_row(int index, warp_mma::Sums sums) const {
    float* to = &sum(warp, index * kColumns + lane / 4, lane % 4 * 2);
    store_pack(to, Pack<float, 2>{{sums[0], sums[1]}});
    store_pack(to + kColumns / 2 * 4, Pack<float, 2>{{sums[2], sums[3]}});
    return (sums[0] != sums[0]) | (sums[1] != sums[1]) | (sums[2] != sums[2]) |
           (sums[3] != sums[3]);
  }

  // An input row is loaded once for all the output rows whose windows hold it, and a step early if
  // it is small. Those are stored a step late. Returns whether any of this thread's sums is NaN.
  __device__ __forceinline__ bool multiply(const Taps& taps) const {
    warp_mma::Sums sums[Rows] = {};
    bool has_nan = false;
    Row next = load_row(0);
#pragma unroll
    for (int index = 0; index <= kInRows; ++index) {
      const Row row = next;
      if (kInGroup == 1 && index + 1 < kInRows) next = load_row(index + 1);
#pragma unroll
      for (int out = Rows - 1; out >= 0; --out) {
        const int down = index * W::kSpreadDown + W::kLagDown - out * W::kStrideDown;
        if (0 <= down && down < W::kHeight) add_row(sums[out], row, &taps[down * kTerms]);
        if (W::kHeight <= down && down < W::kHeight + W::kSpreadDown)
          has_nan |= store_row(out, sums[out]);
      }
      if (kInGroup > 1 && index + 1 < kInRows) next = load_row(index + 1);
    }
    return has_nan;
  }

  __device__ __forceinline__ float sum_by_terms(int pixel, int channel) const {
    const Chunk* cells = input(pixel % kColumns);
    float total = 0;
#pragma unroll 1
    for (int i = 0; i < W::kHeight * W::kGroupSize; ++i) {
      const int down = i / W::kGroupSize, member = i % W::kGroupSize;
      const int row = pixel / kColumns * W::kStrideDown + down - W::kLagDown;
      if (row % W::kSpreadDown) continue;
      const T* x =
          reinterpret_cast<const T*>(cells + row / W::kSpreadDown * kRowCells * kCellPitch);
      x += channel - channel % W::kGroupSize + member;
#pragma unroll
      for (int across = 0; across < W::kWidth; ++across) {
        if ((pixel + across + W::kLagAcross) % W::kSpreadAcross) continue;
        total += x[Input::of(across / W::kSpreadAcross) * kCellPitch * kOctet] *
                 weight(channel, down * W::kWidth + across, member);
      }
    }
    return total;
  }

  __device__ __forceinline__ void convolve(const Taps& taps) const {
    if constexpr (warp_mma::kTakes<T>) {
      if (!multiply(taps) || kInGroup > 1) return;
    }
#pragma unroll 1
    for (unsigned i = 0; i < 4 * Rows; ++i) {
      const int pixel = i / 2 * 8 + lane / 4, channel = lane % 4 * 2 + i % 2;
      float& own = sum(warp, pixel, channel);
      if (!warp_mma::kTakes<T> || own != own) own = sum_by_terms(pixel, channel);
    }
  }

  // The first of the pixels that a slot of this thread's panel finishes.
  __device__ __forceinline__ int first_pixel(int slot) const {
    return slot / kPanelWidth * kColumns + panel * kPanelWidth + slot % kPanelWidth;
  }

  __device__ __forceinline__ Quad& quad(int pixel, int channel) const {
    return reinterpret_cast<Quad&>(sum(octet, pixel, channel));
  }

  // Adds what it stores to the moments.
  template <class Epilogue, class Moments>
  __device__ __forceinline__ void finish(const Fixed& p, Panel at, const Epilogue& epilogue,
                                         const typename Epilogue::Loaded& constants,
                                         fused::Channels channels, Moments& moments) const {
    const int column = at.column + slot % kPanelWidth * p.columns.dilation;
    const int end = min(p.rows.out, at.row + Rows * p.rows.dilation), step = 2 * p.rows.dilation;
    int row = at.row + slot / kPanelWidth * p.rows.dilation;
    if (at.image >= p.images || column >= p.columns.out || row >= end) return;
    fused::Place place = {at.image, (at.image * p.rows.out + row) * p.columns.out + column};
    auto operands = epilogue.load_at(place, channels);
#pragma unroll 1
    for (const Quad* from = &quad(first_pixel(slot), 0);; from += 2 * kColumns) {
      const auto own = bit_cast<fused::Values>(Pack<Quad, 2>{{from[0], from[kQuadPitch]}});
      const auto now = operands;
      const fused::Place here = place;
      if ((row += step) < end) {
        place.pixel += step * p.columns.out;
        operands = epilogue.load_at(place, channels);
      }
      moments.template add<Epilogue::kHasPair>(
          epilogue.finish(own, constants, now, here, channels));
      if (row >= end) return;
    }
  }

  // The whole block must call this. A share takes the place of sums that only its thread reads.
  template <class Moments>
  __device__ __forceinline__ void store_moments(const Fixed& p, Panel at, fused::Channels channels,
                                                const Moments& moments) const {
    using F = conditional_t<(Moments::kPowers > 1), double, float>;
    constexpr int kInQuad = sizeof(Quad) / sizeof(F), kQuads = kOctet / kInQuad;
    constexpr bool kSumsBatch = Moments::kSumsBatch;
    static_assert(Rows >= kQuads);
    const auto place = [&](int pixel, unsigned i) -> Quad& {
      return quad(pixel + i / 2 * 2 * kColumns, i % 2 * 4);
    };
    const bool has_part = kSumsBatch ? panel == 0 : at.image < p.images;
    const int64_t part = kSumsBatch ? blockIdx.y : at.index;
#pragma unroll
    for (int power = 0; power < Moments::kPowers; ++power) {
      if (power > 0) __syncthreads();
      const auto quads = bit_cast<Pack<Quad, kQuads>>(moments.share(power));
#pragma unroll
      for (int i = 0; i < kQuads; ++i) place(first_pixel(slot), i) = quads[i];
      __syncthreads();
      if (slot >= kOctet || !has_part || channels.first >= channels.end) continue;
      F total = 0;
#pragma unroll
      for (int i = 0; i < (kSumsBatch ? kWarpSize : kPanelSlots); ++i) {
        const Quad& shares = place(kSumsBatch ? i : first_pixel(i), slot / kInQuad % kQuads);
        total += reinterpret_cast<const F*>(&shares)[slot % kInQuad];
      }
      p.moments[(power * int64_t{p.parts} + part) * channels.end + channels.first + slot] = total;
    }
  }
};

// The source starts a panel's copies in `fetch`. Once they have landed, each warp calls `complete`,
// which must leave its octet of the input in the tile.
template <class Moments, class Tile, class Source, class Epilogue>
__device__ __forceinline__ void walk(const Tile& tile, const Fixed& p, const Source& source,
                                     const Epilogue& epilogue) {
  const int first_octet = blockIdx.x * Tile::kOctets;
  const fused::Channels channels = {(first_octet + tile.octet) * kOctet, p.octets * kOctet};
  const bool multiplies = first_octet + tile.warp < p.octets;
  const bool finishes = channels.first < channels.end;

  int strip = blockIdx.y, rows_left = p.rows.length;
  Panel next = tile.locate(p, strip);
  tile.fetch_weights(p);
  source.fetch(next);
  const auto constants =
      epilogue.load_constants({min(channels.first, channels.end - kOctet), channels.end});
  await_blocks_copies();
  const auto taps = Tile::kInGroup == 1 ? tile.diagonal_taps() : tile.full_taps(p);

  Moments moments;
  while (true) {
    if (multiplies) {
      source.complete();
      tile.convolve(taps);
    }
    __syncthreads();
    const Panel at = next;
    const bool ends_strip = (rows_left -= Tile::kRows) == 0;
    if (ends_strip) {
      next = tile.locate(p, strip += gridDim.y);
      rows_left = p.rows.length;
    } else {
      next.row += Tile::kRows * p.rows.dilation;
    }
    if (strip < p.strips) source.fetch(next);
    if (finishes) tile.finish(p, at, epilogue, constants, channels, moments);
    if (Moments::kPowers && (Moments::kSumsBatch ? strip >= p.strips : ends_strip)) {
      tile.store_moments(p, at, channels, moments);
      moments = {};
    }
    if (strip >= p.strips) return;
    await_blocks_copies();
  }
}

// The input as it lies in x.
template <class Tile>
struct Copied {
  const Tile& tile;
  const Fixed& p;

  __device__ __forceinline__ void fetch(Panel at) const {
    const int octet = blockIdx.x * Tile::kOctets + tile.octet;
    if (octet >= p.octets) return;
    tile.for_each_cell(p, at, [&](int cell, const Chunk* pixel, bool is_inside) {
      start_copy(tile.shared + cell * Tile::kCellPitch + tile.octet, pixel + octet, is_inside);
    });
  }

  __device__ __forceinline__ void complete() const {}
};

template <class Epilogue>
struct Parameters {
  Fixed fixed;
  Epilogue epilogue;
};

// The grid is the blocks that share the channels, by those that share the strips.
template <class Tile, int Resident, class Moments, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Resident)
    depthwise_kernel(const __grid_constant__ Parameters<Epilogue> p) {
  extern __shared__ Chunk chunks[];
  const Tile tile = {chunks};
  await_earlier_kernels();
  walk<Moments>(tile, p.fixed, Copied<Tile>{tile, p.fixed}, p.epilogue);
}

}  // namespace fusedconv::depthwise
