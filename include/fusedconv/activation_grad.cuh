// The backward passes of bias_act and of a convolution's epilogue. Each reads dy and what the
// forward pass saved, writes dx, and sums the bias's gradient on the way.
#include "fusedconv/activation.cuh"
#include "fusedconv/channel_pass.cuh"

namespace fusedconv {
namespace {

template <class T, bool Smooth>
struct ActivationGrad {
  static constexpr int N = kLanes<T>, kSums = 1, kInFlight = Smooth ? 2 : 4,
                       kResident = Smooth ? 2 : 4;
  struct Loaded {
    Words<T, N> dy, x;
    unsigned slopes;
  };

  ActivationGradParams p;
  Activator<Acc<T>> activator;
  ChannelIndex channels;

  bool is_aligned() const { return are_aligned(p.dy, p.saved, p.dx); }

  __device__ __forceinline__ Values<T> constants(int64_t at) const {
    return Smooth && p.bias.data ? channels.load<T>(p.bias, at) : Values<T>{};
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    if constexpr (Smooth) return {load_raw<T>(p.dy, at, lanes), load_raw<T>(p.saved, at, lanes), 0};
    return {
        load_raw<T>(p.dy, at, lanes), {}, load_slopes<T>(p.saved, at, activator.leaks(), lanes)};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Values<T>& bias, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = to_values<T>(in.dy);
    if constexpr (Smooth) {
      Values<T> z = to_values<T>(in.x);
      z += bias;
      dispatch_act<true>(activator.act, [&](auto act) {
#pragma unroll
        for (int i = 0; i < N; ++i) g[i] = activator.backward(act, g[i], z[i]);
      });
    } else {
      g = activator.backward(g, in.slopes);
    }
    store_values<T>(p.dx, at, g, lanes);
    terms[0] = g;
  }
};

template <class T>
struct EpilogueGrad {
  static constexpr int N = kLanes<T>, kSums = 1, kInFlight = 2, kResident = 4;
  struct Loaded {
    Words<T, N> dy, y;
  };

  EpilogueGradParams p;
  ChannelIndex channels;

  bool is_aligned() const { return are_aligned(p.dy, p.y, p.mask.data, p.dconv, p.dresidual); }

  __device__ __forceinline__ Values<T> constants(int64_t at) const {
    return p.scale.data ? channels.load<T>(p.scale, at) : Values<T>{};
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    return {load_raw<T>(p.dy, at, lanes), p.y ? load_raw<T>(p.y, at, lanes) : Words<T, N>{}};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Values<T>& scale, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = to_values<T>(in.dy);
    if (p.y) apply_gate(g, to_values<T>(in.y));
    if (p.mask.data) g *= load_operand<T>(p.mask, at, lanes);
    terms[0] = g;
    store_values<T>(p.dresidual, at, g, lanes);
    if (p.scale.data) g *= scale;
    store_values<T>(p.dconv, at, g, lanes);
  }
};

struct StoreTotal {
  BiasGrad to;

  __device__ void operator()(int64_t channel, const double* total) const {
    store_as(to.dtype, to.data, channel, *total);
  }
};

template <class T, class Op>
void launch_with_sums(const Op& op, const Extent& extent, const BiasGrad& dbias,
                      cudaStream_t stream) {
  channel_pass::launch_with_totals<T>(op, extent, dbias.partials, StoreTotal{dbias}, stream);
}

}  // namespace

int64_t partial_sums_count(DType dtype, const Extent& extent) {
  int64_t count;
  dispatch_dtype(dtype, [&](auto zero) {
    count = channel_pass::partials_of<decltype(zero)>(extent, channel_pass::kMostResident).count;
  });
  return count;
}

void launch_activation_grad(const ActivationGradParams& p, cudaStream_t stream) {
  dispatch_dtype(p.dtype, [&](auto zero) {
    dispatch_bool(is_smooth(p.activation.act), [&](auto smooth) {
      using T = decltype(zero);
      const ActivationGrad<T, decltype(smooth)::value> op{p, Activator<Acc<T>>(p.activation),
                                                          ChannelIndex(p.extent)};
      launch_with_sums<T>(op, p.extent, p.dbias, stream);
    });
  });
}

void launch_epilogue_grad(const EpilogueGradParams& p, cudaStream_t stream) {
  dispatch_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_with_sums<T>(EpilogueGrad<T>{p, ChannelIndex(p.extent)}, p.extent, p.dbias, stream);
  });
}

}  // namespace fusedconv
