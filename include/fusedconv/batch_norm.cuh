// Batch norm with live statistics. Forward, one pass reads x for the statistics, unless the
// convolution took them, and the epilogue kernel normalises. Backward, one pass reads dy, x and any
// slopes for two sums, and another reads them again and writes dx. After each summing pass a small
// kernel works out each channel's values.
#pragma once

#include "fusedconv/activation.cuh"
#include "fusedconv/channel_pass.cuh"

namespace fusedconv {

// Per-channel values have the type that sums are taken in. The statistics are these rows.
enum StatisticsRow { kMean, kInverseDeviation, kScale, kShift };

// With g the gradient before the activation, dx = scale * g + factor * x + constant.
enum ScratchRow { kFactor, kConstant };

template <class T>
__device__ Acc<T>* row_of(const void* table, const Extent& extent, int row) {
  return const_cast<Acc<T>*>(static_cast<const Acc<T>*>(table)) + row * extent.channels;
}

// Sums of x - pivot and of its square. The pivot is one of the channel's own values, so the sums
// stay small where the mean is large and plain sums of squares would cancel.
template <class T>
struct Moments {
  static constexpr int kSums = 2, kInFlight = 4;

  const void* x;
  const T* pivot;
  ChannelIndex channels;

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

// Fills `statistics`, and updates the running ones.
template <class T>
struct StoreStatistics {
  const T* pivots;  // An element of x in channel 0, or null if the sums are of x itself.
  void* statistics;
  const void *weight, *bias;                   // Optional.
  const void* residual_statistics;             // Optional: the residual's shift joins ours.
  void *running_mean, *running_var, *batches;  // Optional. The last is an int64 counter.
  Extent extent;
  double momentum, eps;

  __device__ void operator()(int64_t c, const double* totals) const {
    using F = Acc<T>;
    const auto own = [&](const void* table, int row = 0) -> F& {
      return row_of<T>(table, extent, row)[c];
    };
    const double n = extent.count / extent.channels, offset = totals[0] / n;
    const F pivot = pivots ? F(pivots[c * extent.inner]) : F(0);
    const double mean = pivot + offset;
    const double spread = totals[1] / n - offset * offset, variance = spread < 0 ? 0 : spread;
    const double inverse = rsqrt(variance + eps);
    const double scale = weight ? own(weight) * inverse : inverse;
    double shift = (bias ? own(bias) : 0) - mean * scale;
    if (residual_statistics) shift += own(residual_statistics, kShift);
    if (running_mean) {
      const F old_mean = own(running_mean), old_variance = own(running_var);
      own(running_mean) = (1 - momentum) * old_mean + momentum * mean;
      own(running_var) = (1 - momentum) * old_variance + momentum * variance * n / (n - 1);
    }
    own(statistics, kMean) = mean;
    own(statistics, kInverseDeviation) = inverse;
    own(statistics, kScale) = scale;
    own(statistics, kShift) = shift;
    if (batches && c == 0) ++*static_cast<int64_t*>(batches);
  }
};

// Sums of g and of g * (x - mean), or else dx, which may be dy. dresidual is optional. A ReLU or
// a smooth activation straight after the norm needs no slopes: its input follows from x.
template <class T, class Act, bool Summing>
struct NormGrad {
  static constexpr int kSums = Summing ? 2 : 1, kInFlight = Summing ? 4 : 2;
  struct Loaded {
    Words<T, kLanes<T>> dy, x;
    unsigned slopes;
  };
  struct Constants {
    Values<T> scale, shift, mean, factor, constant;
  };

  const void *dy, *slopes, *x, *statistics;
  void *scratch, *dx, *dresidual;
  Extent extent;
  Act activation;
  ChannelIndex channels;

  __device__ __forceinline__ Constants constants(int64_t at) const {
    const auto own = [&](const void* table, int row) {
      return channels.load<T>({row_of<T>(table, extent, row), kDTypeOf<Acc<T>>}, at);
    };
    Constants all{own(statistics, kScale), own(statistics, kShift)};
    if constexpr (Summing) {
      all.mean = own(statistics, kMean);
    } else {
      all.factor = own(scratch, kFactor);
      all.constant = own(scratch, kConstant);
    }
    return all;
  }

  template <class L>
  __device__ __forceinline__ Loaded load(int64_t at, L lanes) const {
    return {load_raw<T>(dy, at, lanes), load_raw<T>(x, at, lanes),
            load_slopes<T>(slopes, at, Act::kLeaks, lanes)};
  }

  template <class L>
  __device__ __forceinline__ void finish(const Loaded& in, const Constants& own, int64_t at,
                                         L lanes, Values<T>* terms) const {
    Values<T> g = activation.from_slopes(to_values<T>(in.dy), in.slopes), z = to_values<T>(in.x);
    if (Act::kSmooth || (Act::kIsRelu && !slopes)) {
      Values<T> normalised = rounded_product(z, own.scale);
      normalised += own.shift;
      if constexpr (Act::kSmooth) {
#pragma unroll
        for (int i = 0; i < kLanes<T>; ++i) g[i] = activation.from_input(g[i], normalised[i]);
      } else {
        apply_gate(g, normalised);
      }
    }
    if constexpr (Summing) {
      z -= own.mean;
      z *= g;
      terms[0] = g;
      terms[1] = z;
    } else {
      store_values<T>(dresidual, at, g, lanes);
#pragma unroll
      for (int i = 0; i < kLanes<T>; ++i)
        g[i] = fma(g[i], own.scale[i], fma(z[i], own.factor[i], own.constant[i]));
      store_values<T>(dx, at, g, lanes);
    }
  }
};

template <class T>
struct StoreGradients {
  const void* statistics;
  void *scratch, *dweight, *dbias;
  Extent extent;

  __device__ void operator()(int64_t c, const double* totals) const {
    const auto own = [&](const void* table, int row = 0) -> Acc<T>& {
      return row_of<T>(table, extent, row)[c];
    };
    const double n = extent.count / extent.channels;
    const double inverse = own(statistics, kInverseDeviation), scale = own(statistics, kScale);
    own(dweight) = totals[1] * inverse;
    own(dbias) = totals[0];
    const Acc<T> factor = own(scratch, kFactor) = -scale * inverse * inverse * totals[1] / n;
    own(scratch, kConstant) = -scale * totals[0] / n - double{factor} * own(statistics, kMean);
  }
};

}  // namespace fusedconv
