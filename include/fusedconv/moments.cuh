// Sums an expression's results by channel, over each image or over the batch, as it stores them.
//
// Moments are float64 of the shape (powers, images, parts, channels), and yet to be summed over
// parts. They are the sums of the first result, and with two powers also of its square, or of the
// second result of a pair. The whole batch may count as one image.
//
// A block has one part of one image, and up to 256 of its channels. A thread owns eight channels of
// every `rows`th pixel. Device memory sees each tensor once, and 8 bytes for each sum of a part.
#pragma once

#include "fusedconv/fused_expression.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::moments {

using fused::kLanes;
using fused::Per;
using fused::Values;

constexpr int kThreads = 256;

struct Geometry {
  const void* x;
  double* moments;
  int64_t power_stride;
  int pitch, channels, pixels, part_pixels;
  int rows, runs;  // How many times the block's threads cover its packs, and its channels.
  Divisor packs, width, blocks_across, parts;
  Divisor image_pixels;  // For the operands that have a value for each image.
};

template <class Expression>
struct Parameters {
  Geometry fixed;
  Expression expression;
};

// Plain float sums of squares would cancel where the mean is large. These are taken around the
// part's first pixel, and only the totals are moved back to zero, in float64.
template <class T, int Powers, int InFlight, int Resident, class Expression>
__global__ void __launch_bounds__(kThreads, Resident)
    moments_kernel(const __grid_constant__ Parameters<Expression> all) {
  constexpr bool kSquares = Powers == 2 && !Expression::kHasPair;
  __shared__ Values of_threads[Powers][kThreads], pivots[kThreads / kLanes];
  __shared__ float of_runs[Powers][kThreads];
  const Geometry& p = all.fixed;
  const Expression& expression = all.expression;
  const int thread = threadIdx.x, width = p.width.value;
  int across, part, pack;
  const int image_part = p.blocks_across.divide_small(blockIdx.x, across);
  const int image = p.parts.divide_small(image_part, part);
  const int row = p.packs.divide_small(thread, pack);
  const int skipped = min(part * p.part_pixels, p.pixels);
  const int count = min(p.part_pixels, p.pixels - skipped);
  const fused::Channels channels{across * width + pack * kLanes, p.channels};

  // Past the part's end it stays on the last pixel, which is in the cache.
  const auto place_of = [&](int i) {
    const int pixel = image * p.pixels + skipped + min(i, count - 1);
    return fused::Place{p.image_pixels.divide_small(pixel), pixel};
  };
  struct Pixel {
    Words<T, kLanes> own;
    typename Expression::Loaded others;
  };
  const auto load = [&](int i) {
    const fused::Place place = place_of(i);
    const T* x = static_cast<const T*>(p.x) + int64_t{place.pixel} * p.pitch + channels.first;
    Pixel pixel;
    pixel.own = load_words<kLanes>(x, AllLanes{});
    expression.template load<Per::kPixel>(pixel.others, place, channels);
    return pixel;
  };
  await_earlier_kernels();

  Values pivot{}, sums[Powers] = {};
  if (row < p.rows && channels.first < p.channels && count > 0) {
    const auto constants = expression.load_constants(channels);
    Pixel pixels[InFlight];
    const auto load_round = [&](int i) {
#pragma unroll
      for (int j = 0; j < InFlight; ++j) pixels[j] = load(i + j * p.rows);
    };
    load_round(row);
    if constexpr (kSquares) {
      Pixel first = load(0);
      expression.template load<Per::kImage>(first.others, place_of(0), channels);
      pivot = expression.transform(unpack<float, T, kLanes>(first.own), constants, first.others);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) pivot[k] = isfinite(pivot[k]) ? pivot[k] : 0;
    }
    for (int i = row;;) {
#pragma unroll
      for (int j = 0; j < InFlight; ++j, i += p.rows) {
        if (i >= count) continue;
        // These come from L1, and would cost too many registers in flight.
        expression.template load<Per::kImage>(pixels[j].others, place_of(i), channels);
        fused::Terms terms = expression.finish(unpack<float, T, kLanes>(pixels[j].own), constants,
                                               pixels[j].others, place_of(i), channels);
        if constexpr (kSquares) {
          terms.first -= pivot;
          terms.second = terms.first;
          terms.second *= terms.first;
        }
        sums[0] += terms.first;
        if constexpr (Powers == 2) sums[1] += terms.second;
      }
      if (i >= count) break;
      load_round(i);
    }
  }
  if (kSquares && row == 0) pivots[pack] = pivot;
#pragma unroll
  for (int power = 0; power < Powers; ++power) of_threads[power][thread] = sums[power];
  __syncthreads();

  int column;
  const int run = p.width.divide_small(thread, column);
#pragma unroll
  for (int power = 0; power < Powers; ++power) {
    const float* table = reinterpret_cast<const float*>(of_threads[power]);
    float sum = 0;
    for (int i = run; i < p.rows; i += p.runs) sum += table[i * width + column];
    of_runs[power][thread] = sum;
  }
  __syncthreads();

  const int channel = across * width + column;
  if (run > 0 || channel >= p.channels) return;
  float totals[Powers] = {};
  for (int i = 0; i < p.runs; ++i) {
#pragma unroll
    for (int power = 0; power < Powers; ++power)
      totals[power] += of_runs[power][i * width + column];
  }
  double* to = p.moments + int64_t{image_part} * p.channels + channel;
  if constexpr (kSquares) {
    const double centre = pivots[column / kLanes][column % kLanes], sum = totals[0];
    to[0] = sum + count * centre;
    to[p.power_stride] = totals[1] + (isfinite(sum) ? centre * (2 * sum + count * centre) : 0);
  } else {
#pragma unroll
    for (int power = 0; power < Powers; ++power) to[power * p.power_stride] = totals[power];
  }
}

}  // namespace fusedconv::moments
