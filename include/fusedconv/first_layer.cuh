// A convolution from up to 8 channels, which reads an image of any strides, in halves or float32.
//
// A tile is 32 columns by some rows of outputs. The block rounds its pixels of x into shared memory
// as pairs of channels, and then each warp multiplies patches of 8 columns by 2 rows with its 16
// or 32 filters, which stay in registers for all of the block's tiles. Both sides of a product
// are zero where it has no tap or channel, so that no Inf meets a zero that the layer lacks.
//
// The filters are ordered so that a thread is left with 8 adjacent ones of a pixel. Device memory
// sees x and the results once. Other blocks on the multiprocessor work while this one waits for x.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"
#include "fusedconv/warp_mma.cuh"

namespace fusedconv::first_layer {

constexpr int kColumns = 32, kPatchWidth = 8;

// An element's bits, or zero. Given a branch instead, the compiler waits for each pixel in turn.
template <class X>
__device__ __forceinline__ uint32_t load_if(bool is_inside, const X* base, uint32_t offset) {
#define FC_LOAD_IF(bytes, type)                                                     \
  asm volatile(                                                                     \
      "{ .reg .pred loads; .reg .u64 at; setp.ne.u32 loads, %1, 0;"                 \
      "  mad.wide.u32 at, %3, " bytes ", %2; @loads ld.global." type " %0, [at]; }" \
      : "+r"(bits)                                                                  \
      : "r"(uint32_t{is_inside}), "l"(__cvta_generic_to_global(base)), "r"(offset))
  uint32_t bits = 0;
  if constexpr (sizeof(X) == 2) {
    FC_LOAD_IF("2", "u16");
  } else {
    FC_LOAD_IF("4", "u32");
  }
  return bits;
#undef FC_LOAD_IF
}

template <int Taps, int Stride, int Dilation>
struct Axis {
  static constexpr int kTaps = Taps, kStride = Stride, kDilation = Dilation;
  static constexpr int inputs_of(int outputs) {
    return (outputs - 1) * Stride + (Taps - 1) * Dilation + 1;
  }
};

struct Fixed {
  const void* x;
  const uint16_t* weight;
  int64_t stride_n, stride_c;
  uint32_t stride_h, stride_w;
  int in_h, in_w, out_h, out_w, pad_h, pad_w, filters, tiles;
  Divisor tiles_down, tiles_across;
};

// By its first output.
struct Corner {
  int image, row, column;
};

// `Teams` of `TeamSize` warps each have `Filters` filters, and a team's warps share the patches.
template <class X, class T, int Channels, class Down, class Across, int Rows, int Filters,
          int Teams, int TeamSize>
struct Tile {
  static constexpr int kWarps = Teams * TeamSize, kThreads = kWarps * kWarpSize;
  static constexpr int kInRows = Down::inputs_of(Rows), kInColumns = Across::inputs_of(kColumns);
  // The taps that end one row of the window and begin the next then lie in different banks.
  static constexpr int kRowPitch = kInColumns + (Across::kStride == 1 ? 8 : 0);
  static constexpr int kTaps = Down::kTaps * Across::kTaps, kPairs = ceil_div(Channels, 2);
  // A step of the sum is four pairs, one for each of four neighbouring lanes.
  static constexpr int kDepth = kTaps * kPairs, kSteps = ceil_div(kDepth, 4);
  static constexpr int kProducts = Filters / 8;
  static_assert(Rows % 2 == 0 && (Filters == 16 || Filters == 32));

  const Fixed& p;
  uint32_t* shared;
  int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  int first_filter = (blockIdx.y * Teams + warp % Teams) * Filters;

  struct Weights {
    uint32_t of[kProducts][kSteps];
    int offsets[kSteps];  // In bytes, from a window's first pair to the one for this lane.
  };

  __device__ __forceinline__ bool has_pair(int step) const {
    return 4 * step + 3 < kDepth || 4 * step + lane % 4 < kDepth;
  }

  __device__ __forceinline__ Weights load_weights() const {
    Weights weights;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Every kPairs steps a lane is four taps on, so most addresses differ by a constant.
      const int depth = step % kPairs * 4 + lane % 4, pair = depth % kPairs;
      const int skipped = step / kPairs * 4, tap = skipped + depth / kPairs;
      constexpr int kWrap = Down::kDilation * kRowPitch - Across::kTaps * Across::kDilation;
      const int pixel = tap * Across::kDilation + tap / Across::kTaps * kWrap;
      weights.offsets[step] = (pixel * kPairs + pair) * sizeof(uint32_t);
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        const int column = lane / 4;
        const int filter =
            first_filter + (Filters == 32 ? column / 2 * 8 + 2 * j + column % 2 : 8 * j + column);
        const int start = (min(filter, p.filters - 1) * kTaps + depth / kPairs) * Channels;
        const uint16_t* from = p.weight + (start + 2 * pair) + skipped * Channels;
        const bool has_second = 2 * pair + 1 < Channels;
        uint32_t& both = weights.of[j][step] = 0;
        if (has_pair(step)) both = from[0] + from[has_second] * (has_second ? 1u << 16 : 0);
      }
    }
    return weights;
  }

  // A warp loads runs of 32 pixels of a row, and then the block shares the columns that are left.
  static constexpr int kRuns = kInColumns / kWarpSize, kLeftOver = kInColumns % kWarpSize;
  static constexpr int kRunLoads = ceil_div(kInRows, kWarps) * kRuns;
  static constexpr int kLoads = kRunLoads + ceil_div(kInRows * kLeftOver, kThreads);

  struct Pixel {
    unsigned row, column;
  };

  static __device__ __forceinline__ Pixel pixel_of(unsigned thread, int load) {
    constexpr int kWidth = kLeftOver ? kLeftOver : 1;
    if (load < kRunLoads)
      return {thread / kWarpSize + load / kRuns * kWarps,
              thread % kWarpSize + load % kRuns * kWarpSize};
    const unsigned index = thread + (load - kRunLoads) * kThreads;
    return {index / kWidth, kRuns * kWarpSize + index % kWidth};
  }

  // A thread has the loads of several pixels in flight before it stores any.
  __device__ __forceinline__ void load_input(Corner corner) const {
    constexpr int kBatch = ceil_div(kLoads, ceil_div(kLoads, 40 / Channels));
    unsigned thread;  // Read anew, or each load's place would keep registers between the tiles.
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    __builtin_assume(thread < kThreads);
    const X* image = static_cast<const X*>(p.x) + corner.image * p.stride_n;
    const int top = corner.row * Down::kStride - p.pad_h;
    const int left = corner.column * Across::kStride - p.pad_w;
#pragma unroll
    for (int first = 0; first < kLoads; first += kBatch) {
      uint32_t bits[kBatch][2 * kPairs] = {};
#pragma unroll
      for (int i = 0; i < kBatch && first + i < kLoads; ++i) {
        const Pixel pixel = pixel_of(thread, first + i);
        const unsigned row = top + pixel.row, column = left + pixel.column;
        const bool is_inside = (pixel.row < kInRows) & (row < p.in_h) & (column < p.in_w);
        const uint32_t offset = row * p.stride_h + column * p.stride_w;
#pragma unroll
        for (int c = 0; c < Channels; ++c)
          bits[i][c] = load_if(is_inside, image + c * p.stride_c, offset);
      }
#pragma unroll
      for (int i = 0; i < kBatch && first + i < kLoads; ++i) {
        Pack<uint32_t, kPairs> pairs;
#pragma unroll
        for (int k = 0; k < kPairs; ++k) {
          const uint32_t low = bits[i][2 * k], high = bits[i][2 * k + 1];
          pairs[k] = is_same_v<X, float>
                         ? round_pair<T>(__uint_as_float(low), __uint_as_float(high))
                         : low + (high << 16);
        }
        const Pixel pixel = pixel_of(thread, first + i);
        if (pixel.row < kInRows)
          store_pack(shared + (pixel.row * kRowPitch + pixel.column) * kPairs, pairs);
      }
    }
  }

  using Sums = Pack<warp_mma::Sums, kProducts>;

  // Of the patch at this place in the tile.
  __device__ __forceinline__ Sums multiply(const Weights& weights, int row, int column) const {
    constexpr int kToNextRow = Down::kStride * kRowPitch * kPairs;
    const uint32_t* window =
        shared + row * kToNextRow + (column + lane / 4) * Across::kStride * kPairs;
    Sums sums = {};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      warp_mma::Matrices<4> x = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (step + i / 2 == kSteps || !has_pair(step + i / 2)) continue;
        const char* upper = reinterpret_cast<const char*>(window) + weights.offsets[step + i / 2];
        x[i] = reinterpret_cast<const uint32_t*>(upper)[i % 2 * kToNextRow];
      }
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        if (step + 1 < kSteps) {
          warp_mma::add_product<T>(sums[j], x, weights.of[j][step], weights.of[j][step + 1]);
        } else {
          warp_mma::add_product<T>(sums[j], {{x[0], x[1]}}, weights.of[j][step]);
        }
      }
    }
    return sums;
  }

  // With 32 filters a thread finishes its column in both rows, and with 16 in one of them.
  static constexpr int kOwnRows = Filters / 16;

  __device__ __forceinline__ int own_filter() const { return first_filter + lane % kProducts * 8; }
  __device__ __forceinline__ int own_row(int i) const { return i + lane % 4 / kProducts; }

  __device__ __forceinline__ fused::Values own_values(const Sums& sums, int i) const {
    fused::Values values;
#pragma unroll
    for (int k = 0; k < fused::kLanes; ++k)
      values[k] = sums[k / 2 % kProducts][2 * (i + k / 2 / kProducts) + k % 2];
    if constexpr (Filters == 16) return fused::gather_columns(values);
    return values;
  }

  template <class Epilogue>
  __device__ __forceinline__ void run(const Epilogue& epilogue) const {
    const Weights weights = load_weights();
    const fused::Channels channels = {own_filter(), p.filters};
    const auto constants =
        epilogue.load_constants({channels.first < channels.end ? channels.first : 0, channels.end});
    for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      int down, across;
      const int image = p.tiles_down.divide_small(p.tiles_across.divide_small(tile, across), down);
      const Corner corner = {image, down * Rows, across * kColumns};
      load_input(corner);
      __syncthreads();
      constexpr int kAcross = kColumns / kPatchWidth;
      const int patches = first_filter < p.filters ? Rows / 2 * kAcross : 0;
#pragma unroll 1
      for (unsigned patch = warp / Teams; patch < patches; patch += TeamSize) {
        const int row = patch / kAcross * 2, column = patch % kAcross * kPatchWidth;
        if (corner.row + row >= p.out_h || corner.column + column >= p.out_w) continue;
        const Sums sums = multiply(weights, row, column);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const fused::Values own = own_values(sums, i);
          const int y = corner.row + row + own_row(i), x = corner.column + column + lane / 4;
          if (y >= p.out_h || x >= p.out_w || channels.first >= channels.end) continue;
          const fused::Place place = {image, (image * p.out_h + y) * p.out_w + x};
          epilogue.finish(own, constants, epilogue.load_at(place, channels), place, channels);
        }
      }
      __syncthreads();
    }
  }
};

template <class Epilogue>
struct Parameters {
  Fixed fixed;
  Epilogue epilogue;
};

// The grid is the blocks that share the tiles, by those that share the filters.
template <class Tile, int Resident, class Epilogue>
__global__ void __launch_bounds__(Tile::kThreads, Resident)
    first_layer_kernel(const __grid_constant__ Parameters<Epilogue> p) {
  extern __shared__ __align__(16) uint32_t pairs[];
  await_earlier_kernels();
  Tile{p.fixed, pairs}.run(p.epilogue);
}

}  // namespace fusedconv::first_layer
