// Everything that follows a convolution, and all of bias_act's forward pass, in one pass.
// A block takes 512 consecutive packs and a thread two of them. Each tensor is read or written
// once, plus one or two bits an element when slopes are kept.
#pragma once

#include "fusedconv/activation.cuh"
#include "fusedconv/elementwise.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 2;

// The regular forms are for whole, aligned packs of one dtype. Without the index arithmetic of the
// general one they have instructions to spare at full memory speed. In the last, a pack may begin
// anywhere in the channels, as in an RGB image or a plane of odd size.
enum class Form { kGeneral, kRegular, kBiasAlone, kBiasAnywhere };

// y = activation((x * scale + bias + residual * residual_scale) * mask). y may be x.
struct EpilogueOperands {
  const void* x;
  void* y;
  uint8_t* slopes;         // Optional: one or two bits an element for the backward pass.
  Operand bias, scale;     // One value a channel.
  Operand residual, mask;  // Laid out as x.
  Operand residual_scale;  // One value a channel. Not with a mask.
};

template <class Act>
struct EpilogueParams {
  EpilogueOperands operands;
  int64_t count;
  ChannelIndex channels;
  Act activation;
  bool mask_gates;  // It is a ReLU's output, and zeroes the result where it is not positive.
};

template <class T, class Act, Form Kind, bool ScalesResidual>
__global__ void __launch_bounds__(kThreads) epilogue_kernel(const EpilogueParams<Act> p) {
  const EpilogueOperands& o = p.operands;
  const Act& activation = p.activation;
  constexpr int N = kLanes<T>;
  constexpr bool kRegular = Kind != Form::kGeneral;
  constexpr bool kHasOthers = Kind == Form::kGeneral || Kind == Form::kRegular;
  using Index = conditional_t<kRegular, uint32_t, int64_t>;
  const Index count = p.count;
  const Index first = (Index{blockIdx.x} * kThreads * kPacksPerThread + threadIdx.x) * N;
  await_earlier_kernels();

  Words<T, N> x[kPacksPerThread], residuals[kPacksPerThread], masks[kPacksPerThread];
#pragma unroll
  for (int u = 0; u < kPacksPerThread; ++u) {
    const Index index = first + u * kThreads * N;
    if constexpr (!kRegular) {
      x[u] = load_raw<T>(o.x, index, lanes_before<N>(index, count));
    } else if (index < count) {
      x[u] = load_raw<T>(o.x, index, AllLanes{});
      if (kHasOthers && o.residual.data)
        residuals[u] = load_raw<T>(o.residual.data, index, AllLanes{});
      if (kHasOthers && !ScalesResidual && o.mask.data)
        masks[u] = load_raw<T>(o.mask.data, index, AllLanes{});
    }
  }

#pragma unroll
  for (int u = 0; u < kPacksPerThread; ++u) {
    const Index index = first + u * kThreads * N;
    if (index >= count) return;
    const Lanes lanes = lanes_before<N>(index, count);
    const auto per_channel = [&](Operand operand) {
      return kRegular && Kind != Form::kBiasAnywhere
                 ? p.channels.template load_regular<T>(operand, index)
                 : p.channels.template load<T>(operand, index);
    };
    const auto per_element = [&](Operand operand, const Words<T, N>& loaded) {
      return kRegular ? to_values<T>(loaded) : load_operand<T>(operand, index, lanes);
    };
    Values<T> v = to_values<T>(x[u]);
    if (kHasOthers && o.scale.data) v = rounded_product(v, per_channel(o.scale));
    if (o.bias.data) v += per_channel(o.bias);
    if (kHasOthers && o.residual.data) {
      Values<T> residual = per_element(o.residual, residuals[u]);
      if constexpr (ScalesResidual) residual *= per_channel(o.residual_scale);
      v += residual;
    }
    if (kHasOthers && !ScalesResidual && o.mask.data) {
      const Values<T> mask = per_element(o.mask, masks[u]);
      p.mask_gates ? apply_gate(v, mask) : v *= mask;
    }

    const bool keep_slopes = !Act::kSmooth && o.slopes != nullptr;
    unsigned slopes = 0;
    if (keep_slopes) {
#pragma unroll
      for (int i = 0; i < N; ++i) slopes |= activation.template slope<N>(v[i]) << i;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = activation.value(v[i]);
    if (activation.clamped) {
      if (keep_slopes) {
#pragma unroll
        for (int i = 0; i < N; ++i) slopes |= activation.clamp_blocks(v[i]) << i;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) v[i] = activation.clamp(v[i]);
    }
    T* y = static_cast<T*>(o.y) + index;
    kRegular ? store_pack(y, convert<T>(v)) : store_pack(y, convert<T>(v), lanes);
    if (keep_slopes) store_slopes<T>(o.slopes, index, Act::kLeaks, slopes);
  }
}

}  // namespace fusedconv
