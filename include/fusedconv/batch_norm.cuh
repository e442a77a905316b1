// Batch norm with live statistics. Forward, one pass reads x for the statistics, unless the
// convolution took them, and the epilogue kernel normalises. Backward, one pass reads dy, x and any
// slopes for two sums, and another reads them again and writes dx. After each summing pass a small
// kernel works out each channel's values.
#include "fusedconv/activation.cuh"
#include "fusedconv/channel_pass.cuh"

namespace fusedconv {
namespace {

// With g the gradient before the activation, dx = scale * g + factor * x + constant.
enum ScratchRow { kFactor, kConstant, kPartials = 4 };

template <class T>
__host__ __device__ Acc<T>* row_of(const void* table, const Extent& extent, int row) {
  return const_cast<Acc<T>*>(static_cast<const Acc<T>*>(table)) + row * extent.channels;
}

// Sums of x - pivot and of its square. The pivot is one of the channel's own values, so the sums
// stay small where the mean is large and plain sums of squares would cancel.
template <class T>
struct Moments {
  static constexpr int kSums = 2, kInFlight = 4, kResident = 4;

  const void* x;
  const T* pivot;
  ChannelIndex channels;

  bool is_aligned() const { return are_aligned(x); }

  __device__ __forceinline__ Values<T> constants(int64_t at) const {
    return channels.sample(pivot, at);
  }

  template <class L>
  __device__ __forceinline__ auto load(int64_t at, L lanes) const {
    return load_raw<T>(x, at, lanes);
  }

  template <class L>
  __device__ __forceinline__ void finish(const Words<T, kLanes<T>>& in, const Values<T>& pivots,
                                         int64_t, L, Values<T>* terms) const {
    terms[0] = to_values<T>(in);
    terms[0] -= pivots;
    terms[1] = terms[0];
    terms[1] *= terms[0];
  }
};

template <class T>
struct StoreStatistics {
  BatchNormParams p;

  __device__ void operator()(int64_t c, const double* totals) const {
    using F = Acc<T>;
    const auto own = [&](const void* table, int row = 0) -> F& {
      return row_of<T>(table, p.extent, row)[c];
    };
    const double n = p.extent.count / p.extent.channels, offset = totals[0] / n;
    const F pivot = p.moments ? F(0) : F(static_cast<const T*>(p.pivot)[c * p.extent.inner]);
    const double mean = pivot + offset;
    const double spread = totals[1] / n - offset * offset, variance = spread < 0 ? 0 : spread;
    const double inverse = rsqrt(variance + p.eps);
    const double scale = p.weight ? own(p.weight) * inverse : inverse;
    double shift = (p.bias ? own(p.bias) : 0) - mean * scale;
    if (p.residual_statistics) shift += own(p.residual_statistics, kShift);
    if (p.running_mean) {
      const F old_mean = own(p.running_mean), old_variance = own(p.running_var);
      own(p.running_mean) = (1 - p.momentum) * old_mean + p.momentum * mean;
      own(p.running_var) = (1 - p.momentum) * old_variance + p.momentum * variance * n / (n - 1);
    }
    own(p.statistics, kMean) = mean;
    own(p.statistics, kInverseDeviation) = inverse;
    own(p.statistics, kScale) = scale;
    own(p.statistics, kShift) = shift;
    if (p.batches && c == 0) ++*static_cast<int64_t*>(p.batches);
  }
};

// Sums of g and of g * (x - mean), or else dx.
template <class T, bool Summing>
struct NormGrad {
  static constexpr int kSums = Summing ? 2 : 1, kInFlight = Summing ? 4 : 2,
                       kResident = Summing ? 2 : 3;
  struct Loaded {
    Words<T, kLanes<T>> dy, x;
    unsigned slopes;
  };
  struct Constants {
    Values<T> scale, shift, mean, factor, constant;
  };

  BatchNormGradParams p;
  Activator<Acc<T>> activator;
  ChannelIndex channels;

  bool is_aligned() const { return are_aligned(p.dy, p.x, p.dx, p.dresidual); }

  __device__ __forceinline__ Constants constants(int64_t at) const {
    const auto own = [&](const void* table, int row) {
      return channels.load<T>({row_of<T>(table, p.extent, row), kDTypeOf<Acc<T>>}, at);
    };
    Constants all{own(p.statistics, kScale), own(p.statistics, kShift)};
    if constexpr (Summing) {
      all.mean = own(p.statistics, kMean);
    } else {
      all.factor = own(p.scratch, kFactor);
      all.constant = own(p.scratch, kConstant);
    }
    return all;
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    return {load_raw<T>(p.dy, at, lanes), load_raw<T>(p.x, at, lanes),
            load_slopes<T>(p.slopes, at, activator.leaks(), lanes)};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Constants& own, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = activator.backward(to_values<T>(in.dy), in.slopes), x = to_values<T>(in.x);
    if (activator.act == Act::kRelu && !p.slopes) {
      Values<T> normalised = rounded_product(x, own.scale);
      normalised += own.shift;
      apply_gate(g, normalised);
    }
    if constexpr (Summing) {
      x -= own.mean;
      x *= g;
      terms[0] = g;
      terms[1] = x;
    } else {
      store_values<T>(p.dresidual, at, g, lanes);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i)
        g[i] = fma(g[i], own.scale[i], fma(x[i], own.factor[i], own.constant[i]));
      store_values<T>(p.dx, at, g, lanes);
    }
  }
};

template <class T>
struct StoreGradients {
  BatchNormGradParams p;

  __device__ void operator()(int64_t c, const double* totals) const {
    const auto own = [&](const void* table, int row = 0) -> Acc<T>& {
      return row_of<T>(table, p.extent, row)[c];
    };
    const double n = p.extent.count / p.extent.channels;
    const double inverse = own(p.statistics, kInverseDeviation), scale = own(p.statistics, kScale);
    own(p.dweight) = totals[1] * inverse;
    own(p.dbias) = totals[0];
    const Acc<T> factor = own(p.scratch, kFactor) = -scale * inverse * inverse * totals[1] / n;
    own(p.scratch, kConstant) = -scale * totals[0] / n - double{factor} * own(p.statistics, kMean);
  }
};

}  // namespace

void launch_batch_norm(const BatchNormParams& p, cudaStream_t stream) {
  dispatch_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p.moments) {
      const Extent sums{p.moment_rows * p.extent.channels, p.extent.channels, 1};
      channel_pass::launch_totals<2>(sums, p.moments, StoreStatistics<T>{p}, stream);
    } else {
      const Moments<T> moments{p.x, static_cast<const T*>(p.pivot), ChannelIndex(p.extent)};
      void* partials = row_of<T>(p.scratch, p.extent, kPartials);
      channel_pass::launch_with_totals<T>(moments, p.extent, partials, StoreStatistics<T>{p},
                                          stream);
    }
    if (!p.y) return;
    const auto statistic = [&](const void* table, int row) {
      return Operand{table ? row_of<T>(table, p.extent, row) : nullptr, kDTypeOf<Acc<T>>};
    };
    launch_epilogue(
        {p.dtype, p.extent, p.activation, p.x, p.y, static_cast<uint8_t*>(p.slopes),
         statistic(p.statistics, kShift), statistic(p.statistics, kScale),
         Operand{p.residual, p.dtype}, Operand{}, false, statistic(p.residual_statistics, kScale)},
        stream);
  });
}

void launch_batch_norm_grad(const BatchNormGradParams& p, cudaStream_t stream) {
  dispatch_dtype(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Activator<Acc<T>> activator(p.activation);
    const ChannelIndex channels(p.extent);
    void* partials = row_of<T>(p.scratch, p.extent, kPartials);
    channel_pass::launch_with_totals<T>(NormGrad<T, true>{p, activator, channels}, p.extent,
                                        partials, StoreGradients<T>{p}, stream);
    channel_pass::launch<T>(NormGrad<T, false>{p, activator, channels}, p.extent, nullptr, stream);
  });
}

}  // namespace fusedconv
