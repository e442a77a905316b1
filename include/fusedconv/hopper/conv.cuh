// What the wide, cluster, halo and stem kernels have in common.
//
// They take fp16 or bf16 and sum in fp32. All tensors but the stem's input are channels-last and
// 16-byte aligned, and channel counts are multiples of 64. Python checks what each one needs.
#pragma once

namespace fusedconv::hopper {

// One input of a convolution and the window over it. Pairs are (rows, columns).
struct Source {
  int channels;  // 0 if there is no such input.
  int size[2], kernel[2], stride[2], padding[2], dilation[2];
};

// y = relu(((conv(x) + conv(shortcut_x)) * scale + bias + residual) * mask), and
// next_y = relu(conv1x1(y) + next_bias). All but the first convolution are optional. A mask is a
// gate, which zeroes y where it is <= 0, or else multiplies, as y's dtype or as signed bytes.
struct Operands {
  const void *x, *weight, *bias, *scale, *residual, *mask;
  const void *shortcut_x, *shortcut_weight, *next_weight, *next_bias;
  void *y, *next_y;
  void* moments;  // Room for (2, rows of blocks, filters) partial sums of y and of its square.
};

}  // namespace fusedconv::hopper
