// Our own tensor-core convolutions, for compute capability 9.0 alone.
//
// They take fp16 or bf16 and sum in fp32. All tensors but the stem's input are dense, channels-last
// and 16-byte aligned, and channel counts are multiples of 64. Python checks what each one needs.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "fusedconv/types.h"

namespace fusedconv::hopper {

// One input of a convolution and the window over it. Pairs are (rows, columns).
struct Source {
  int channels;  // 0 if there is no such input.
  std::array<int, 2> size, kernel, stride, padding, dilation;
};

// A gate zeroes y where it is <= 0. The others multiply, and are of y's dtype or signed bytes.
enum class Masking { kGate, kHalves, kBytes };

// y = relu(((conv(x) + conv(shortcut_x)) * scale + bias + residual) * mask), and
// next_y = relu(conv1x1(y) + next_bias). All but the first convolution are optional.
struct Conv {
  DType dtype;
  int batch, filters;
  std::array<int, 2> size;  // The convolution's result, before any pooling.
  Source main, shortcut;
  bool relu;
  Masking masking;
  int next_filters;
  bool next_relu;
  int tiling;       // The wide kernel's filters a tile, or the cluster kernel's blocks a tile.
  bool from_start;  // The wide kernel's order of pixels, so that it and its neighbours meet in L2.

  // For the stem alone.
  DType x_dtype;
  std::array<int, 4> x_strides;  // All of x lies within 2^31 elements.
  bool pooled;                   // A 3x3 max pool with stride 2 and padding 1 follows.

  int pixels() const { return batch * size[0] * size[1]; }
};

struct Operands {
  const void *x, *weight, *bias, *scale, *residual, *mask;
  const void *shortcut_x, *shortcut_weight, *next_weight, *next_bias;
  void *y, *next_y;
  // For the wide kernel without a next convolution: room for (2, wide_moment_rows(), filters)
  // partial sums of y and of its square.
  void* moments;
};

// Any window, for many pixels. This one alone takes a scale or a mask that is no gate: in tiles of
// 128 or 256 filters, without a gate, moments or a next convolution.
void launch_wide(const Conv& conv, const Operands& operands, cudaStream_t stream);
int wide_moment_rows(const Conv& conv);
// Any window, for few pixels. No next convolution and no gate.
void launch_cluster(const Conv& conv, const Operands& operands, cudaStream_t stream);
// 3x3 with stride 1 from 64 channels. A residual or a gate, and no other convolution.
void launch_halo(const Conv& conv, const Operands& operands, cudaStream_t stream);
// 7x7 with stride 2 from up to 3 channels of any strides. A bias, a ReLU and the pool alone.
void launch_stem(const Conv& conv, const Operands& operands, cudaStream_t stream);

}  // namespace fusedconv::hopper
