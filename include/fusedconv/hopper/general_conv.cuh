// A convolution of any multiple of 8 channels, between any prologue and any epilogue.
//
// A block is one warpgroup, and a tile is 64 to 256 pixels by 8 to 128 filters. Two to four blocks
// share a multiprocessor, so that one's epilogue runs beside another's products. The first warp
// keeps a ring of stages full, and is ahead into the next tile during an epilogue.
//
// A tile's pixels are consecutive, or a rectangle 8 wide. At stride 1 a rectangle is loaded once
// with its border, as a patch, and each tap is a later start in it. Otherwise each tap is a load of
// its own. Rectangles can also be of one group, or of one slice of a volume. A prologue rewrites
// the pixels in shared memory, apart from the padding. Device memory sees every tensor once.
//
// Where all the weights of a tile fit, a block can keep its filters and load them only once.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/hopper/copies.cuh"
#include "fusedconv/hopper/image_moments.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::hopper {

constexpr int kTileWidth = 8;

// The taps that one load of pixels serves, their dilation, and how many of their rows a step takes.
template <int Rows, int Columns, int RowDilation, int ColumnDilation, int StepRows>
struct Window {
  static constexpr int kRows = Rows, kColumns = Columns, kStepRows = StepRows;
  static constexpr int kRowDilation = RowDilation, kColumnDilation = ColumnDilation;
};

// It has Products times 64 pixels, and a step takes Depth channels. One that Normalises has room
// for each pixel's mean and inverse deviation. The weights come last, with a slot for each stage,
// or for each step if it Keeps them.
template <bool IsRectangle, bool Normalises, bool Keeps, int Products, int Filters, int Depth,
          int Stages, class W>
struct Tile : W {
  static constexpr bool kIsRectangle = IsRectangle, kNormalises = Normalises, kKeeps = Keeps;
  static constexpr int kProducts = Products, kFilters = Filters, kChannels = Depth;
  static constexpr int kStages = Stages, kPixels = 64 * Products, kHeight = kPixels / kTileWidth;
  static constexpr int kBytesPerRow = 2 * Depth, kPieces = Depth / fused::kLanes;
  static constexpr int kPatchWidth = kTileWidth + (W::kColumns - 1) * W::kColumnDilation;
  static constexpr int kPatchPixels = kPatchWidth * (kHeight + (W::kRows - 1) * W::kRowDilation);
  static constexpr int kStepTaps = W::kStepRows * W::kColumns;
  static constexpr int kPatchBytes = kPatchPixels * kBytesPerRow;
  static constexpr int kWeightBytes = kStepTaps * Filters * kBytesPerRow;
  static constexpr int kPatches = 1 + ceil_div(Stages - 1, W::kRows / W::kStepRows);
  static constexpr int kPatchSlot = ceil_div(kPatchBytes, kSwizzleSpan) * kSwizzleSpan;
  static constexpr int kWeightSlot = ceil_div(kWeightBytes, kSwizzleSpan) * kSwizzleSpan;
  static constexpr int kBarriersAt = kPatches * kPatchSlot;
  static constexpr int kStatisticsAt = kBarriersAt + Stages * 8;
  static constexpr int kWeightsAt =
      ceil_div(kStatisticsAt + Normalises * kPixels * 8, kSwizzleSpan) * kSwizzleSpan;

  static __device__ __forceinline__ uint32_t weights_at(int stage, int step) {
    return kWeightsAt + (Keeps ? step : stage) * kWeightSlot;
  }

  // Swizzled rows, of which every eighth lies `pitch` rows after the last.
  static __device__ __forceinline__ uint64_t describe(uint32_t address, int pitch) {
    constexpr uint64_t kSwizzle = Depth == 64 ? 1 : Depth == 32 ? 2 : 3;
    return kSwizzle << 62 | describe_blocks(address, 16, pitch * kBytesPerRow);
  }

  static __device__ __forceinline__ uint32_t piece_at(uint32_t slot, int row, int piece) {
    return slot + row * kBytesPerRow + (piece ^ row * kBytesPerRow / 128 % kPieces) * 16;
  }
};

// Where a tile begins in the result. `filter` is counted within its group.
struct Origin {
  int pixel, column, row, slice, image, group, filter;
  int index;  // How many tiles of pixels come before it.
};

// Triples are (slices, rows, columns). Channels and filters are those of one group.
struct Geometry {
  Tiles x, weight;
  double* moments;
  const void* normalised;  // x again, for a layer norm.
  int pitch;
  float eps;
  int tiles, steps, channels, filters, pixels, summed_images;
  int size[3], out_size[3], stride[3], padding[3], dilation[3];
  int loads[3];  // For each block of channels, along each side of the window.
  bool is_matrix, from_end;
  Divisor filter_tiles, per_group, across, down, slices, per_image;
  Divisor tiles_per_sum;  // The tiles of pixels whose moments belong together.

  template <class S>
  __device__ __forceinline__ Origin origin_of(int tile) const {
    Origin o;
    int filter_tile;
    const int index = o.index =
        filter_tiles.divide_small(from_end ? max(tiles - 1 - tile, 0) : tile, filter_tile);
    o.group = per_group.divide_small(filter_tile, filter_tile);
    o.filter = filter_tile * S::kFilters;
    o.pixel = index * S::kPixels;
    const int rows = across.divide_small(S::kIsRectangle ? index : o.pixel, o.column);
    o.image = slices.divide_small(down.divide_small(rows, o.row), o.slice);
    if constexpr (S::kIsRectangle) {
      o.column *= kTileWidth, o.row *= S::kHeight;
      o.pixel = ((o.image * out_size[0] + o.slice) * out_size[1] + o.row) * out_size[2] + o.column;
    }
    return o;
  }
};

template <class Prologue, class Epilogue>
struct Params {
  Geometry fixed;
  Prologue prologue;
  Epilogue epilogue;
};

// A step's place in the sum and in shared memory. The loads and the products each walk with one.
template <class S>
struct Step {
  int window_row = 0, channel = 0, right = 0, down = 0, slice = 0;
  int stage = 0, parity = 0, patch = 0;

  // True after a tile's last step.
  __device__ __forceinline__ bool advance(const Geometry& g) {
    if (++stage == S::kStages) stage = 0, parity ^= 1;
    if (S::kStepRows < S::kRows && (window_row += S::kStepRows) < S::kRows) return false;
    window_row = 0;
    if (++patch == S::kPatches) patch = 0;
    if ((channel += S::kChannels) < g.channels) return false;
    channel = 0;
    if (++right < g.loads[2]) return false;
    right = 0;
    if (++down < g.loads[1]) return false;
    down = 0;
    if (++slice < g.loads[0]) return false;
    slice = 0;
    return true;
  }

  // The input's column, row and slice at the corner of this step's load.
  __device__ __forceinline__ int3 corner(const Geometry& g, const Origin& o) const {
    return {o.column * g.stride[2] - g.padding[2] + (S::kIsRectangle ? right * g.dilation[2] : 0),
            o.row * g.stride[1] - g.padding[1] + (S::kIsRectangle ? down * g.dilation[1] : 0),
            o.slice * g.stride[0] - g.padding[0] + slice * g.dilation[0]};
  }
};

template <class S>
class Loader {
 public:
  __device__ Loader(const Geometry& g, uint32_t base)
      : g_(g), base_(base), tile_(blockIdx.x), origin_(g.origin_of<S>(tile_)) {}

  // The whole first warp calls this, when a stage is free.
  __device__ __forceinline__ void load_next() {
    if (tile_ >= g_.tiles) return;
    if (is_elected()) load();
    ++steps_;
    if (at_.advance(g_)) origin_ = g_.origin_of<S>(tile_ += gridDim.x);
  }

 private:
  __device__ __forceinline__ void load() const {
    const Barrier done = Barrier{base_ + S::kBarriersAt}[at_.stage];
    const Origin& o = origin_;
    const bool has_weights = S::kKeeps && steps_ >= g_.steps;
    done.arrive_expecting(!has_weights * S::kWeightBytes + (at_.window_row == 0) * S::kPatchBytes);
    if (at_.window_row == 0) {
      const uint32_t to = base_ + at_.patch * S::kPatchSlot;
      const int3 corner = at_.corner(g_, o);
      if constexpr (S::kIsRectangle) {
        g_.x.load(to, done, at_.channel, int4{corner.x, corner.y, corner.z + o.group, o.image});
      } else if (g_.is_matrix) {
        g_.x.load(to, done, at_.channel, o.pixel);
      } else {
        g_.x.load_tap(to, done, at_.channel, int3{corner.x, corner.y, o.image},
                      at_.right * g_.dilation[2], at_.down * g_.dilation[1]);
      }
    }
    if (has_weights) return;
    const int load = (at_.slice * g_.loads[1] + at_.down) * g_.loads[2] + at_.right;
    g_.weight.load(base_ + S::weights_at(at_.stage, steps_), done, at_.channel,
                   o.group * g_.filters + o.filter,
                   (load * S::kRows + at_.window_row) * S::kColumns);
  }

  const Geometry& g_;
  uint32_t base_;
  int tile_, steps_ = 0;
  Origin origin_;
  Step<S> at_;
};

// For a layer norm before a 1x1 layer. Four lanes sum a pixel around its first value, from L2,
// which the loads of the tile are filling anyway.
template <class T, class S>
__device__ __forceinline__ void take_statistics(const Geometry& g, const Origin& o, float2* to) {
  constexpr int kTeam = 4, kPixelsAtOnce = kWarpgroup / kTeam, kTurns = S::kPixels / kPixelsAtOnce;
  const T* pixels[kTurns];
  float pivots[kTurns], first[kTurns] = {}, second[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int pixel = min(o.pixel + turn * kPixelsAtOnce + int(threadIdx.x) / kTeam, g.pixels - 1);
    pixels[turn] = static_cast<const T*>(g.normalised) + pixel * g.pitch;
    pivots[turn] = *pixels[turn];
  }
#pragma unroll 3
  for (int c = threadIdx.x % kTeam * fused::kLanes; c < g.channels; c += kTeam * fused::kLanes) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto values = convert<float>(load_pack<fused::kLanes>(pixels[turn] + c));
#pragma unroll
      for (int i = 0; i < fused::kLanes; ++i) {
        first[turn] += values[i] - pivots[turn];
        second[turn] += square(values[i] - pivots[turn]);
      }
    }
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int other = 1; other < kTeam; other *= 2) {
      first[turn] += __shfl_xor_sync(~0u, first[turn], other);
      second[turn] += __shfl_xor_sync(~0u, second[turn], other);
    }
    const float offset = __fdividef(first[turn], g.channels);
    const float variance = maximum(__fdividef(second[turn], g.channels) - square(offset), 0.f);
    if (threadIdx.x % kTeam == 0)
      to[turn * kPixelsAtOnce + threadIdx.x / kTeam] = {pivots[turn] + offset,
                                                        rsqrtf(variance + g.eps)};
  }
  __syncthreads();
}

// For a patch, or the pixels of a 1x1 layer. A thread has the same eight channels of several.
// If the result is also stored, each pixel is so by the first tile of filters that ends there.
template <class T, class S, class Prologue>
__device__ __forceinline__ void apply_prologue(const Geometry& g, const Prologue& prologue,
                                               const Origin& o, const Step<S>& at, uint32_t patch,
                                               Barrier landed, const float2* statistics) {
  constexpr int kPixelsAtOnce = kWarpgroup / S::kPieces;
  const int piece = threadIdx.x % S::kPieces, channel = at.channel + piece * fused::kLanes;
  const int3 corner = at.corner(g, o);
  const auto is_within = [](int place, int size) { return unsigned(place) < unsigned(size); };
  const int group = o.group * g.channels;
  const fused::Channels channels{group + min(channel, g.channels - fused::kLanes),
                                 group + g.channels};
  const auto constants = prologue.load_constants(channels);
  const auto of_image = prologue.load_at({o.image}, channels);
  landed.wait(at.parity);
  const auto place_of = [&](int pixel) {
    return shared_pointer<T>(S::piece_at(patch, pixel, piece));
  };
  const auto rewrite = [&](int pixel, Pack<T, fused::kLanes> given) {
    const bool is_inside =
        pixel < S::kPatchPixels &&
        (!S::kIsRectangle || (is_within(corner.y + pixel / S::kPatchWidth, g.size[1]) &&
                              is_within(corner.x + pixel % S::kPatchWidth, g.size[2])));
    const int image = g.per_image.divide_small(min(o.pixel + pixel, g.pixels - 1));
    auto values = convert<float>(given);
    if constexpr (S::kNormalises) {
      const float2 own = statistics[pixel];
#pragma unroll
      for (int i = 0; i < fused::kLanes; ++i) values[i] = (values[i] - own.x) * own.y;
    }
    values = prologue.transform(values, constants,
                                S::kIsRectangle ? of_image : prologue.load_at({image}, channels));
    if (is_inside) store_pack(place_of(pixel), convert<T>(values));
    if constexpr (Prologue::kStores) {
      const int row = corner.y + pixel / S::kPatchWidth - o.row;
      const int column = corner.x + pixel % S::kPatchWidth - o.column;
      const int index = o.pixel + (S::kIsRectangle ? row * g.size[2] + column : pixel);
      const bool is_own = S::kIsRectangle
                              ? is_within(row, S::kHeight) && is_within(column, kTileWidth)
                              : index < g.pixels;
      fused::Values out[] = {values};
      prologue.store(out, index, channels, is_inside && is_own && o.filter == 0);
    }
  };
  if (channel < g.channels && is_within(corner.z, g.size[0])) {
    // The compiler cannot move a load ahead of a store to the same memory, so several come first.
    constexpr int kTurns = ceil_div(S::kPatchPixels, kPixelsAtOnce);
    constexpr int kAtOnce = ceil_div(kTurns, ceil_div(kTurns, 4));
#pragma unroll 1
    for (int turn = 0; turn < kTurns; turn += kAtOnce) {
      const unsigned first = threadIdx.x % kWarpgroup / S::kPieces + turn * kPixelsAtOnce;
      Pack<T, fused::kLanes> given[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pixel = first + i * kPixelsAtOnce;
        given[i] = pixel < S::kPatchPixels ? load_pack<fused::kLanes>(place_of(pixel))
                                           : Pack<T, fused::kLanes>{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) rewrite(first + i * kPixelsAtOnce, given[i]);
    }
  }
  settle_shared_memory();
  __syncthreads();
}

// Four neighbouring lanes have the sums of 2 x Products pixels. In each round they swap some, so
// that each has eight filters of one pixel. A chunk is the rounds that have the same filters.
template <class S, class Epilogue>
class Finisher {
 public:
  static constexpr int kPieces = S::kFilters / fused::kLanes, kAcross = kPieces > 2 ? 4 : kPieces;
  static constexpr int kChunks = ceil_div(kPieces, kAcross), kDown = 4 / kAcross;
  static constexpr int kOwnPixels = 2 * S::kProducts, kRounds = ceil_div(kOwnPixels, kDown);

  // Starts loading the first rounds' operands. Prefetching them to L2 a tile earlier is slower.
  __device__ __forceinline__ Finisher(const Geometry& g, const Epilogue& epilogue, const Origin& o)
      : g_(g), epilogue_(epilogue), o_(o) {
    constants_[0] = epilogue.load_constants(channels(0));
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) load(turn);
  }

  template <class Moments>
  __device__ __forceinline__ void finish(const float* sums, Moments& moments) {
    // Without a branch between them, one round runs while another waits. That takes registers.
    constexpr bool kOverlapsRounds = Moments::kPowers == 0 && Epilogue::kOperands <= 2;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk + 1 < kChunks)
        constants_[chunk + 1] = epilogue_.load_constants(channels(chunk + 1));
      typename Moments::Chunk summed;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int turn = chunk * kRounds + round;
        const bool is_mine = has_filters(chunk) && has_pixel(round);
        fused::Terms terms{fused::gather_columns(pairs(sums, chunk, round))};
        if (is_mine || kOverlapsRounds) {
          terms = epilogue_.finish(terms.first, constants_[chunk], loaded_[turn % kAhead],
                                   place(round), channels(chunk), is_mine);
        }
        if (turn + kAhead < kChunks * kRounds) load(turn + kAhead);
        summed.add(terms, round == 0, is_mine);
      }
      moments.add(chunk, summed);
    }
  }

  __device__ __forceinline__ bool has_filters(int chunk) const {
    return piece(chunk) < kPieces && o_.filter + piece(chunk) * fused::kLanes < g_.filters;
  }

  // Those of the tile's first piece, if this lane has none.
  __device__ __forceinline__ fused::Channels channels(int chunk) const {
    const int group = o_.group * g_.filters;
    return {group + o_.filter + has_filters(chunk) * piece(chunk) * fused::kLanes,
            group + g_.filters};
  }

 private:
  static constexpr int kAhead = kChunks * kRounds < 4 ? kChunks * kRounds : 4;

  static __device__ int piece(int chunk) { return chunk * kAcross + threadIdx.x % kAcross; }
  static __device__ int own_pixel(int round) { return round * kDown + threadIdx.x % 4 / kAcross; }
  static __device__ int column() { return threadIdx.x % kWarpSize / 4; }
  static __device__ int row(int round) {
    return own_pixel(round) / 2 * 8 + threadIdx.x / kWarpSize * 2 + own_pixel(round) % 2;
  }

  static __device__ __forceinline__ fused::Values pairs(const float* sums, int chunk, int round) {
    fused::Values values{};
#pragma unroll
    for (int i = 0; i < fused::kLanes; ++i) {
      const int piece = chunk * kAcross + i / 2 % kAcross, pixel = round * kDown + i / 2 / kAcross;
      if (piece < kPieces && pixel < kOwnPixels)
        values[i] = sums[pixel / 2 * S::kFilters / 2 + 4 * piece + pixel % 2 * 2 + i % 2];
    }
    return values;
  }

  __device__ __forceinline__ fused::Place place(int round) const {
    if constexpr (S::kIsRectangle)
      return {o_.image, o_.pixel + row(round) * g_.out_size[2] + column()};
    const int pixel = o_.pixel + row(round) * kTileWidth + column();
    return {g_.per_image.divide_small(pixel), pixel};
  }

  __device__ __forceinline__ bool has_pixel(int round) const {
    if (kOwnPixels % kDown && own_pixel(round) >= kOwnPixels) return false;
    if constexpr (!S::kIsRectangle) return place(round).pixel < g_.pixels;
    return o_.row + row(round) < g_.out_size[1] && o_.column + column() < g_.out_size[2];
  }

  __device__ __forceinline__ void load(int turn) {
    const int round = turn % kRounds;
    const fused::Place at = has_pixel(round) ? place(round) : fused::Place{o_.image, o_.pixel};
    loaded_[turn % kAhead] = epilogue_.load_at(at, channels(turn / kRounds));
  }

  const Geometry& g_;
  const Epilogue& epilogue_;
  const Origin& o_;
  typename Epilogue::Loaded constants_[kChunks], loaded_[kAhead];
};

template <class S, class Product, int N>
__device__ __forceinline__ void multiply(float (&sums)[N], uint32_t patch, uint32_t weights) {
  const uint64_t x = S::describe(patch, S::kPatchWidth), weight = S::describe(weights, 8);
  begin_products();
#pragma unroll
  for (int tap = 0; tap < S::kStepTaps; ++tap) {
#pragma unroll
    for (int k = 0; k < S::kChannels / 16; ++k) {
#pragma unroll
      for (int i = 0; i < S::kProducts; ++i) {
        const int pixel = (8 * i + tap / S::kColumns * S::kRowDilation) * S::kPatchWidth +
                          tap % S::kColumns * S::kColumnDilation;
        Product::add(sums + i * S::kFilters / 2, x + pixel * S::kPieces + k * kNextStep,
                     weight + tap * S::kFilters * S::kPieces + k * kNextStep);
      }
    }
  }
  commit_products();
}

// With moments or kept weights the grid is a multiple of the filters' tiles. With moments it walks
// forwards, and those of each image need rectangles.
template <class T, class S, class Product, int Resident, int Powers, class Prologue, class Epilogue>
__global__ void __launch_bounds__(kWarpgroup, Resident)
    general_conv_kernel(const __grid_constant__ Params<Prologue, Epilogue> p) {
  using Finishing = Finisher<S, Epilogue>;
  static_assert(Powers == 0 || Finishing::kAcross == 4);
  const Geometry& g = p.fixed;
  const uint32_t base = shared_base();
  const Barrier full{base + S::kBarriersAt};
  const bool is_loading = warp_index() == 0;
  Loader<S> loader(g, base);
  if (threadIdx.x < S::kStages) full[threadIdx.x].init(1);
  if (threadIdx.x == kWarpSize) g.x.prefetch_map(), g.weight.prefetch_map();
  __syncthreads();
  await_earlier_kernels();
#pragma unroll 1
  for (int stage = 0; is_loading && stage < S::kStages; ++stage) loader.load_next();
  const auto refill = [&] {
    __syncthreads();
    if (is_loading) loader.load_next();
  };

  Step<S> at;
  ImageMoments<Powers, Epilogue::kHasPair, Finishing::kChunks> moments;
  for (int tile = blockIdx.x; tile < g.tiles; tile += gridDim.x) {
    const Origin o = g.origin_of<S>(tile);
    float2* statistics = shared_pointer<float2>(base + S::kStatisticsAt);
    if constexpr (S::kNormalises) take_statistics<T, S>(g, o, statistics);
    Finishing finisher(g, p.epilogue, o);
    float sums[S::kProducts * S::kFilters / 2] = {};
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < g.steps; ++step, at.advance(g)) {
      const uint32_t patch = base + at.patch * S::kPatchSlot;
      if constexpr (!is_same_v<Prologue, fused::Nothing>) {
        if (at.window_row == 0)
          apply_prologue<T>(g, p.prologue, o, at, patch, full[at.stage], statistics);
      }
      full[at.stage].wait(at.parity);
      multiply<S, Product>(
          sums, patch + at.window_row * (S::kRowDilation * S::kPatchWidth * S::kBytesPerRow),
          base + S::weights_at(at.stage, step));
      await_products<1>();
      if (step > 0) refill();
    }
    await_products<0>();
    pin(sums);
    refill();
    finisher.finish(sums, moments);

    if constexpr (Powers > 0) {
      const int sharers = g.filter_tiles.divide_small(gridDim.x);
      int before;
      const int image = g.tiles_per_sum.divide_small(o.index, before);
      const int count = g.tiles_per_sum.value;
      if (before + sharers < count) continue;
      const int parts = 4 * min(sharers, count);
      const int part = 4 * (before % sharers) + threadIdx.x / kWarpSize;
      const int64_t channels = g.per_group.divide_small(g.filter_tiles.value) * g.filters;
      double* to = g.moments + (int64_t{image} * parts + part) * channels;
#pragma unroll
      for (int chunk = 0; chunk < Finishing::kChunks; ++chunk) {
        moments.flush(chunk, to, channels * parts * g.summed_images, finisher.has_filters(chunk),
                      finisher.channels(chunk));
      }
    }
  }
}

}  // namespace fusedconv::hopper
