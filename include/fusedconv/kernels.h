// The kernels' parameters and launchers. Each launches on the current device and throws on failure.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <vector>

#include "fusedconv/types.h"

namespace fusedconv {

// A dense tensor seen as (outer, channels, inner), whatever its rank and layout.
struct Extent {
  int64_t count;
  int64_t channels;
  int64_t inner;
};

// An optional input with the main tensor's type, the type that sums are taken in, or kInt8.
struct Operand {
  const void* data;
  DType dtype;
};

// y = activation((x * scale + bias + residual * residual_scale) * mask). y may be x.
struct EpilogueParams {
  DType dtype;
  Extent extent;
  Activation activation;
  const void* x;
  void* y;
  uint8_t* slopes;         // Optional: one or two bits an element for the backward pass.
  Operand bias, scale;     // One value a channel.
  Operand residual, mask;  // Laid out as x.
  bool mask_gates;         // It is a ReLU's output, and zeroes the result where it is not positive.
  Operand residual_scale;  // One value a channel. Not with a mask or a smooth activation.
};
void launch_epilogue(const EpilogueParams& params, cudaStream_t stream);

// Where a bias's gradient goes. `partials` is null if it is not wanted, and otherwise has room for
// partial_sums_count() values of the type that sums are taken in.
struct BiasGrad {
  void *partials, *data;
  DType dtype;
};
int64_t partial_sums_count(DType dtype, const Extent& extent);

// dx = dy * activation'(x + bias), and its sum for the bias. dx may be dy.
struct ActivationGradParams {
  DType dtype;
  Extent extent;
  Activation activation;
  const void* dy;
  // The epilogue's slopes, its x if the activation is smooth, or null if linear.
  const void* saved;
  Operand bias;
  void* dx;
  BiasGrad dbias;
};
void launch_activation_grad(const ActivationGradParams& params, cudaStream_t stream);

// With g = dy * relu'(y) * mask: dresidual = g, dconv = g * scale, and the sum of g for the bias.
// All but dy are optional, and either result may be dy.
struct EpilogueGradParams {
  DType dtype;
  Extent extent;
  const void *dy, *y;
  Operand mask, scale;
  void *dconv, *dresidual;
  BiasGrad dbias;
};
void launch_epilogue_grad(const EpilogueGradParams& params, cudaStream_t stream);

// Batch norm's per-channel values have the type that sums are taken in. Its scratch has room for
// four of them a channel and two sets of partial sums, and its statistics are these rows.
enum StatisticsRow { kMean, kInverseDeviation, kScale, kShift };

// y = activation(batch_norm(x) + residual). Fills `statistics`, and updates the running ones.
// With a null y it does no more than that.
struct BatchNormParams {
  DType dtype;
  Extent extent;
  Activation activation;
  const void *x, *pivot;  // The pivot is an element of x in channel 0 of the first image.
  void *y, *statistics, *scratch;
  const void *weight, *bias, *residual;  // Optional.
  const void* residual_statistics;       // Optional: the residual is yet to be normalised by these.
  // Optional, and saves a pass: (2, moment_rows, channels) partial sums of x and of its square.
  const double* moments;
  void *slopes, *running_mean, *running_var, *batches;  // Optional. The last is an int64 counter.
  int64_t moment_rows;
  double momentum, eps;
};
void launch_batch_norm(const BatchNormParams& params, cudaStream_t stream);

// Its gradients. dresidual is optional, and dx may be dy. A ReLU straight after the norm needs no
// slopes: they follow from x.
struct BatchNormGradParams {
  DType dtype;
  Extent extent;
  Activation activation;
  const void *dy, *slopes, *x, *statistics;
  void *scratch, *dx, *dweight, *dbias, *dresidual;
};
void launch_batch_norm_grad(const BatchNormGradParams& params, cudaStream_t stream);

// Copies a (filters, channels, rows, columns) weight between dtypes up to float32 and any strides,
// and folds a batch norm into it: each filter is multiplied by gamma / sqrt(variance + eps).
struct WeightCopy {
  DType from_dtype, to_dtype;
  std::array<int64_t, 4> shape, from_strides, to_strides;
  const void* from;
  void* to;
  const float *gamma, *beta, *mean, *variance;  // Each is optional.
  // Optional, together and with `mean`: each filter's factor, and beta - mean * scale as
  // `to_dtype`.
  float* scale;
  void* shift;
  float eps;
};
void launch_weight_copies(const std::vector<WeightCopy>& copies, cudaStream_t stream);

// Max pooling of an aligned channels-last tensor whose pixels are multiples of 16 bytes.
struct MaxPoolParams {
  DType dtype;
  const void* x;
  void* y;
  uint8_t* taps;  // Optional: each maximum's place in its window, row by row.
  int64_t batch;
  int channels, in_h, in_w, out_h, out_w;
  int kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w;
};
void launch_max_pool(const MaxPoolParams& params, cudaStream_t stream);
// Here x is the output's gradient and y the input's.
void launch_max_pool_grad(const MaxPoolParams& params, cudaStream_t stream);

// Casts up to four channels of any strides to channels-last with exactly four, filled with zeros.
struct PadChannelsParams {
  DType x_dtype, y_dtype;
  const void* x;
  void* y;
  int64_t batch, channels, height, width;
  int64_t stride_n, stride_c, stride_h, stride_w;
};
void launch_pad_channels(const PadChannelsParams& params, cudaStream_t stream);

// Whether this build holds code that the current device can run.
bool kernels_run_here();

}  // namespace fusedconv
