// Everything that follows a convolution, and all of bias_act's forward pass, in one pass.
// A block takes 512 consecutive packs and a thread two of them. Each tensor is read or written
// once, plus one or two bits an element when slopes are kept.
#include "fusedconv/activation.cuh"
#include "fusedconv/elementwise.cuh"
#include "fusedconv/launch.cuh"

namespace fusedconv {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 2;

// The regular forms are for whole, aligned packs of one dtype. Without the index arithmetic of the
// general one they have instructions to spare at full memory speed.
enum class Form { kGeneral, kRegular, kBiasAlone };

template <class T, bool Smooth, Form Kind, bool ScalesResidual = false>
__global__ void __launch_bounds__(kThreads)
    epilogue_kernel(const EpilogueParams p, const Activator<Acc<T>> activator,
                    const ChannelIndex channels) {
  constexpr int N = kLanes<T>;
  constexpr bool kRegular = Kind != Form::kGeneral, kHasOthers = Kind != Form::kBiasAlone;
  using Index = std::conditional_t<kRegular, uint32_t, int64_t>;
  const Index count = p.extent.count;
  const Index first = (Index{blockIdx.x} * kThreads * kPacksPerThread + threadIdx.x) * N;
  await_earlier_kernels();

  Words<T, N> x[kPacksPerThread], residuals[kPacksPerThread], masks[kPacksPerThread];
#pragma unroll
  for (int u = 0; u < kPacksPerThread; ++u) {
    const Index index = first + u * kThreads * N;
    if constexpr (!kRegular) {
      x[u] = load_raw<T>(p.x, index, lanes_before<N>(index, count));
    } else if (index < count) {
      x[u] = load_raw<T>(p.x, index, AllLanes{});
      if (kHasOthers && p.residual.data)
        residuals[u] = load_raw<T>(p.residual.data, index, AllLanes{});
      if (kHasOthers && !ScalesResidual && p.mask.data)
        masks[u] = load_raw<T>(p.mask.data, index, AllLanes{});
    }
  }

#pragma unroll
  for (int u = 0; u < kPacksPerThread; ++u) {
    const Index index = first + u * kThreads * N;
    if (index >= count) return;
    const Lanes lanes = lanes_before<N>(index, count);
    const auto per_channel = [&](Operand operand) {
      return kRegular ? channels.load_regular<T>(operand, index) : channels.load<T>(operand, index);
    };
    const auto per_element = [&](Operand operand, const Words<T, N>& loaded) {
      return kRegular ? to_values<T>(loaded) : load_operand<T>(operand, index, lanes);
    };
    Values<T> v = to_values<T>(x[u]);
    if (kHasOthers && p.scale.data) v = rounded_product(v, per_channel(p.scale));
    if (p.bias.data) v += per_channel(p.bias);
    if (kHasOthers && p.residual.data) {
      Values<T> residual = per_element(p.residual, residuals[u]);
      if constexpr (ScalesResidual) residual *= per_channel(p.residual_scale);
      v += residual;
    }
    if (kHasOthers && !ScalesResidual && p.mask.data) {
      const Values<T> mask = per_element(p.mask, masks[u]);
      p.mask_gates ? apply_gate(v, mask) : v *= mask;
    }

    const bool keep_slopes = !Smooth && p.slopes != nullptr;
    unsigned slopes = 0;
    dispatch_act<Smooth>(activator.act, [&](auto act) {
      if (keep_slopes) {
#pragma unroll
        for (int i = 0; i < N; ++i) slopes |= activator.template slope<N>(act, v[i]) << i;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) v[i] = activator.value(act, v[i]);
    });
    if (activator.clamped) {
      if (keep_slopes) {
#pragma unroll
        for (int i = 0; i < N; ++i) slopes |= activator.clamp_blocks(v[i]) << i;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) v[i] = activator.clamp(v[i]);
    }
    T* y = static_cast<T*>(p.y) + index;
    kRegular ? store_pack(y, convert<T>(v)) : store_pack(y, convert<T>(v), lanes);
    if (keep_slopes) store_slopes<T>(p.slopes, index, activator.leaks(), slopes);
  }
}

}  // namespace

void launch_epilogue(const EpilogueParams& p, cudaStream_t stream) {
  dispatch_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const ChannelIndex channels(p.extent);
    const auto matches = [&](Operand operand) { return !operand.data || operand.dtype == p.dtype; };
    const bool is_regular = are_aligned(p.x, p.y, p.residual.data, p.mask.data) &&
                            matches(p.residual) && matches(p.mask) && p.extent.count <= INT32_MAX &&
                            channels.is_regular<T>(p.bias) && channels.is_regular<T>(p.scale) &&
                            channels.is_regular<T>(p.residual_scale);
    const bool has_others = p.scale.data || p.residual.data || p.mask.data;
    const LaunchShape shape{
        grid_size(ceil_div(p.extent.count, kThreads * kPacksPerThread * kLanes<T>)), kThreads};
    const Activator<Acc<T>> activator(p.activation);
    if (p.residual_scale.data) {
      constexpr Form kFastest = sizeof(T) <= 4 ? Form::kRegular : Form::kGeneral;
      if (is_regular)
        return launch_early<epilogue_kernel<T, false, kFastest, true>>(shape, stream, p, activator,
                                                                       channels);
      return launch_early<epilogue_kernel<T, false, Form::kGeneral, true>>(shape, stream, p,
                                                                           activator, channels);
    }
    dispatch_bool(is_smooth(p.activation.act), [&](auto smooth) {
      constexpr bool kSmooth = decltype(smooth)::value;
      if constexpr (sizeof(T) <= 4) {
        if (is_regular && !has_others) {
          return launch_early<epilogue_kernel<T, kSmooth, Form::kBiasAlone>>(shape, stream, p,
                                                                             activator, channels);
        }
        if (is_regular) {
          return launch_early<epilogue_kernel<T, kSmooth, Form::kRegular>>(shape, stream, p,
                                                                           activator, channels);
        }
      }
      launch_early<epilogue_kernel<T, kSmooth, Form::kGeneral>>(shape, stream, p, activator,
                                                                channels);
    });
  });
}

}  // namespace fusedconv
