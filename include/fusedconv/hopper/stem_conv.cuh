// A network's stem in one kernel: the caller's image, 7x7 with stride 2, bias, ReLU and max pool.
//
// A warpgroup keeps 64 filters in its registers and walks down a strip 60 outputs wide, two rows a
// step. Input pixels lie in shared memory with four channels, so that with a stride of 2 the next
// output's window starts 16 bytes further. That is the tensor cores' own row pitch: they read the
// overlapping windows in place. Device memory sees the image and the result once.

#pragma once

#include "fusedconv/hopper/copies.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv::hopper {

constexpr int kSide = 7, kChannels = 3;
constexpr int kColumns = 64, kGoodColumns = 60;  // The last windows run past the 128 input pixels.
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kRingRows = 16, kLineBytes = kColumns * 16;
// A second plane repeats the even pixels with zeros for the odd ones. Windows end there, because
// their eighth pixel has a zero weight, which would still pass on a NaN.
constexpr int kPlaneBytes = kRingRows * kLineBytes;
constexpr int kResultsAt = 2 * kPlaneBytes + kSwizzleSpan, kResultBytes = kColumns * kRowBytes;
constexpr int kSharedBytes = kResultsAt + 4 * kResultBytes + kSwizzleSpan;

struct Params {
  Source source;
  int x_strides[4];      // All of x lies within 2^31 elements.
  int y_pitch, size[2];  // The size is of the convolution's result, before any pooling.
  bool relu;
  Operands operands;
  int steps, strip_steps;
  Divisor across, strips;
};

// Four input rows on their way to shared memory. A thread has two pixels of two of them.
template <class T, class X>
class InputRows {
 public:
  __device__ InputRows(const Params& p, int image, int top, int left)
      : p_(p), row_(top + threadIdx.x / kColumns), column_(left + threadIdx.x % kColumns * 2) {
    image_ = image * p.x_strides[0];
  }

  __device__ __forceinline__ void fetch() {
    const Source& s = p_.source;
    const auto& strides = p_.x_strides;
#pragma unroll
    for (int r = 0; r < 2; ++r, row_ += 2) {
#pragma unroll
      for (int pixel = 0; pixel < 2; ++pixel) {
        const bool inside = row_ < s.size[0] && column_ + pixel < s.size[1];
        const X* x = static_cast<const X*>(p_.operands.x) +
                     (image_ + row_ * strides[2] + (column_ + pixel) * strides[3]);
#pragma unroll
        for (int c = 0; c < kChannels; ++c, x += strides[1])
          values_[r][pixel][c] = inside && c < s.channels ? *x : X{};
      }
    }
  }

  __device__ __forceinline__ void put(uint32_t base, int first_row) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto &even = values_[r][0], &odd = values_[r][1];
      const Pack<X, 8> both{even[0], even[1], even[2], X{}, odd[0], odd[1], odd[2], X{}};
      const auto words = bit_cast<uint4>(convert<T>(both));
      const uint32_t at = base + (first_row % kRingRows + 2 * r) * kLineBytes + threadIdx.x * 16;
      *shared_pointer<uint4>(at) = words;
      *shared_pointer<uint4>(at + kPlaneBytes) = {words.x, words.y, 0, 0};
    }
  }

 private:
  const Params& p_;
  unsigned row_, column_, image_;  // Positions in the padding wrap round.
  X values_[2][2][kChannels];
};

template <class T>
__device__ __forceinline__ void load_filters(const Params& p, int first, Fragment (&w)[2 * kSide]) {
  const int channels = p.source.channels, channel = threadIdx.x % 2 * 2;
#pragma unroll
  for (int i = 0; i < 8 * kSide; ++i) {
    const int filter = first + i % 2 * 8, row = i / 8, column = i / 2 % 4 * 2 + threadIdx.x / 2 % 2;
    // Unsigned, or its addresses would take so many registers that some spill.
    const unsigned place = ((filter * kSide + row) * kSide + column) * channels + channel;
    const T* at = static_cast<const T*>(p.operands.weight) + place;
    const auto value = [&](int c) {
      return column < kSide && channel + c < channels ? at[c] : T{};
    };
    w[i / 4].pairs[i % 4] = bit_cast<uint32_t>(Pack<T, 2>{value(0), value(1)});
  }
  pin(w);
}

// Writes this block's part of a row of the result, which is pooled across on the way.
template <class T, bool Pooled>
__device__ __forceinline__ void write_row(const Params& p, uint32_t staged, int image, int row,
                                          int left) {
  constexpr int kStride = Pooled ? 2 : 1;
  const int height = (p.size[0] + Pooled) >> Pooled, width = (p.size[1] + Pooled) >> Pooled;
  const int piece = threadIdx.x % 8;
  T* y = static_cast<T*>(p.operands.y) + (blockIdx.y * kDepth + piece * 8) +
         ((image * height + row) * width + left / kStride + threadIdx.x / 8) * p.y_pitch;
  const auto read = [&](int pixel) {
    return *shared_pointer<uint4>(swizzled(staged, pixel, piece));
  };
#pragma unroll
  for (int pixel = 0; pixel < kColumns / kStride; pixel += kWarpgroup / 8) {
    const int mine = pixel + threadIdx.x / 8, column = left / kStride + mine;
    if (mine >= kGoodColumns / kStride || column >= width || row >= height) return;
    uint4 v = read(Pooled ? 2 * mine + 1 : mine);
    if constexpr (Pooled) {
      // A neighbour outside the image is replaced by the middle pixel.
      for (const uint4 u :
           {read(2 * mine + (column == 0)), read(2 * mine + 1 + (2 * column + 1 < p.size[1]))}) {
        v = {larger<T>(v.x, u.x), larger<T>(v.y, u.y), larger<T>(v.z, u.z), larger<T>(v.w, u.w)};
      }
    }
    *reinterpret_cast<uint4*>(y + pixel * p.y_pitch) = v;
  }
}

template <class T, class X, bool Pooled>
__global__ void __launch_bounds__(kWarpgroup, kBlocksPerMultiprocessor)
    stem_conv_kernel(const __grid_constant__ Params p) {
  const uint32_t base = shared_base();
  int across, strip;
  const int image = p.strips.divide_small(p.across.divide_small(blockIdx.x, across), strip);
  // A pool's window begins one row and one column early.
  const int own = strip * p.strip_steps, first = max(own - Pooled, 0);
  const int steps = min(own + p.strip_steps, p.steps) - first, left = across * kGoodColumns;
  InputRows<T, X> input(p, image, 4 * first - p.source.padding[0] - 3,
                        2 * (left - Pooled) - p.source.padding[1]);

  await_earlier_kernels();
#pragma unroll
  for (int row = 0; row < 12; row += 4) {
    input.fetch();
    input.put(base, row);
  }
  const FilterRows<T> rows(blockIdx.y * kDepth, p.operands.bias);
  Fragment weights[2 * kSide];
  load_filters<T>(p, rows.first, weights);
  settle_shared_memory();
  __syncthreads();

  const uint32_t floor = floor_of<T>(p.relu);
  Fragment above[kColumns / 16];
#pragma unroll
  for (Fragment& f : above) f = {floor, floor, floor, floor};

  for (int step = 0; step < steps; ++step) {
    if (step + 1 < steps) input.fetch();
    const uint32_t staged = base + kResultsAt + step % 2 * 2 * kResultBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[kColumns / 2];
      rows.start(sums);
      begin_products();
#pragma unroll
      for (int r = 0; r < kSide; ++r) {
        const uint32_t line = base + (4 * step + 3 + 2 * half + r) % kRingRows * kLineBytes;
        wgmma<T, kColumns>(sums, weights[2 * r], describe_blocks(line, 16, 128));
        wgmma<T, kColumns>(sums, weights[2 * r + 1],
                           describe_blocks(line + 32, kPlaneBytes + 16, 128));
      }
      commit_products();
      await_products<0>();
      pin(sums);
      const bool is_real = 2 * (first + step) + half < p.size[0];
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        const uint32_t at = swizzled(staged, 16 * j + rows.pixel(), rows.piece());
        const Fragment y = round_fragment<T>(sums + 8 * j, floor);
        if constexpr (Pooled) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            above[j].pairs[i] = larger<T>(above[j].pairs[i], is_real ? y.pairs[i] : floor);
          if (half == 0) continue;
          store_fragment<true>(at, above[j]);
          above[j] = y;
        } else {
          store_fragment<true>(at + half * kResultBytes, y);
        }
      }
    }
    input.put(base, 4 * step + 12);
    settle_shared_memory();
    __syncthreads();
    if constexpr (Pooled) {
      if (first + step >= own) write_row<T, true>(p, staged, image, first + step, left);
    } else {
      write_row<T, false>(p, staged, image, 2 * (first + step), left);
      write_row<T, false>(p, staged + kResultBytes, image, 2 * (first + step) + 1, left);
    }
  }
}

}  // namespace fusedconv::hopper
