// Turns an image into what cuDNN's fast stem kernels want, in one pass: cast, channels-last, four
// channels. A thread owns four pixels, a block apart, and writes each with one store.
#include "fusedconv/vector.cuh"

namespace fusedconv {
namespace {

constexpr int kThreads = 256;
constexpr int kPixelsPerThread = 4;
constexpr int kChannels = 4;

template <class From, class To>
__global__ void __launch_bounds__(kThreads)
    pad_channels_kernel(const PadChannelsParams p, int64_t pixels, const Divisor width,
                        const Divisor height) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kPixelsPerThread + threadIdx.x;
  Pack<From, kChannels> values[kPixelsPerThread];
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    int64_t w, h;
    const int64_t n = height.divide(width.divide(min(first + u * kThreads, pixels - 1), w), h);
    const From* x =
        static_cast<const From*>(p.x) + n * p.stride_n + h * p.stride_h + w * p.stride_w;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values[u][c] = c < p.channels ? x[c * p.stride_c] : From{};
  }
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    const int64_t pixel = first + u * kThreads;
    if (pixel >= pixels) return;
    store_pack(static_cast<To*>(p.y) + pixel * kChannels, convert<To>(convert<float>(values[u])));
  }
}

}  // namespace

void launch_pad_channels(const PadChannelsParams& p, cudaStream_t stream) {
  const int64_t pixels = p.batch * p.height * p.width;
  const unsigned blocks = grid_size(ceil_div(pixels, kThreads * kPixelsPerThread));
  dispatch_dtype(p.x_dtype, [&](auto from) {
    dispatch_dtype(p.y_dtype, [&](auto to) {
      if constexpr (sizeof(from) == 8 || sizeof(to) == 8) {
        throw std::invalid_argument("fusedconv: float64 channels are never padded");
      } else {
        pad_channels_kernel<decltype(from), decltype(to)>
            <<<blocks, kThreads, 0, stream>>>(p, pixels, Divisor(p.width), Divisor(p.height));
      }
    });
  });
  check(cudaGetLastError(), "launching the channel padding kernel");
}

bool kernels_run_here() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, pad_channels_kernel<float, float>);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return false;
  }
  check(status, "loading the kernels");
  return true;
}

}  // namespace fusedconv
