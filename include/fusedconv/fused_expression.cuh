// An expression of the emitter as another kernel's prologue or epilogue, in fp32.
//
// Its first operand is the kernel's own value. The other operands and the results are channels-last
// tensors, whose pixels may lie a pitch apart. A thread works on eight channels of one pixel at a
// time. Loading is apart from evaluating, so that a kernel can load early.
#pragma once

#include "fusedconv/formulas.cuh"
#include "fusedconv/vector.cuh"

namespace fusedconv::fused {

constexpr int kLanes = 8;
using Values = Pack<float, kLanes>;

// What a tensor has one value for. The last two have one for each channel too.
enum class Per { kTensor, kChannel, kImage, kPixel };

// The channels and the pitch of a whole one are multiples of eight. Others move lane by lane.
template <class T, Per Extent, bool IsWhole>
struct Operand {
  using Type = T;
  static constexpr Per kExtent = Extent;
  static constexpr bool kIsWhole = IsWhole;
};

// The type of an operand that has one bit for each element, and so a byte for eight channels.
struct Bit {};

// A result that is only summed.
struct Unstored {
  using Type = float;
};

template <class Results>
constexpr bool has_pair = false;
template <class First, class... Others>
constexpr bool has_pair<List<First, Unstored, Others...>> = true;

// What a kernel may sum: the first result, as it was stored, and the second of a pair.
struct Terms {
  Values first, second;
};

struct Place {
  int image, pixel;  // Pixels are counted through the whole batch.
};

// Eight channels from `first` on, of which at least one lies before `end`.
struct Channels {
  int first, end;
};

// The compiler would move all that leads to a plain store behind its branch, where it can overlap
// with nothing else.
template <class T>
__device__ __forceinline__ void store_pack_if(bool is_wanted, T* at, const Pack<T, kLanes>& pack) {
  if constexpr (sizeof(T) == 2) {
    const auto words = bit_cast<Pack<uint32_t, 4>>(pack);
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0;"
        "  @wanted st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(uint32_t{is_wanted}),
        "l"(__cvta_generic_to_global(at)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
        "r"(words[3])
        : "memory");
  } else if (is_wanted) {
    store_pack(at, pack);
  }
}

template <class Function, class Operands, class Results, int Numbers>
struct Expression {
  static constexpr int kOperands = Operands::kCount ? Operands::kCount : 1;
  static constexpr int kResults = Results::kCount ? Results::kCount : 1;
  static constexpr bool kStores = Results::kCount > 0;
  // The second result is to be summed in place of the first one's square.
  static constexpr bool kHasPair = has_pair<Results>;

  const void* operands[kOperands];
  void* results[kResults];
  int operand_pitches[kOperands], result_pitches[kResults];
  float numbers[Numbers];

  // Operands as they lie in memory. The compiler drops the words that nothing fills.
  struct Loaded {
    uint32_t words[kOperands][kLanes];
  };

  // Fills in the operands that have an extent from Least to Most.
  template <Per Least, Per Most = Least>
  __device__ __forceinline__ void load(Loaded& loaded, Place place, Channels channels) const {
    Operands::for_each([&](auto operand, int k) {
      using T = typename decltype(operand)::Type;
      constexpr Per kExtent = operand.kExtent;
      if constexpr (Least <= kExtent && kExtent <= Most) {
        const int row = kExtent == Per::kPixel ? place.pixel : place.image;
        const int64_t start = int64_t{row} * operand_pitches[k];
        if constexpr (is_same_v<T, Bit>) {
          const auto* bytes = static_cast<const uint8_t*>(operands[k]);
          loaded.words[k][0] = bytes[start + channels.first / kLanes];
        } else {
          const T* from = static_cast<const T*>(operands[k]) + start;
          Pack<T, kLanes> pack;
          if constexpr (operand.kIsWhole) {
            pack = load_pack<kLanes>(from + channels.first);
          } else {
#pragma unroll
            for (int i = 0; i < kLanes; ++i) {
              pack[i] =
                  from[kExtent == Per::kTensor ? 0 : min(channels.first + i, channels.end - 1)];
            }
          }
          memcpy(loaded.words[k], &pack, sizeof(pack));
        }
      }
    });
  }

  // The operands that are the same for all pixels.
  __device__ __forceinline__ Loaded load_constants(Channels channels) const {
    Loaded loaded;
    load<Per::kTensor, Per::kChannel>(loaded, {}, channels);
    return loaded;
  }

  // The others.
  __device__ __forceinline__ Loaded load_at(Place place, Channels channels) const {
    Loaded loaded;
    load<Per::kImage, Per::kPixel>(loaded, place, channels);
    return loaded;
  }

  __device__ __forceinline__ void evaluate(const Values& own, const Loaded& constants,
                                           const Loaded& others, Values (&out)[kResults]) const {
    Values in[kOperands];
    Operands::for_each([&](auto operand, int k) {
      using T = typename decltype(operand)::Type;
      const uint32_t* words = (operand.kExtent > Per::kChannel ? others : constants).words[k];
      if constexpr (is_same_v<T, Bit>) {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) in[k][i] = words[0] & 1 << i ? 1.f : 0.f;
      } else {
        Pack<T, kLanes> pack;
        memcpy(&pack, words, sizeof(pack));
        in[k] = convert<float>(pack);
      }
    });
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      float x[1 + kOperands] = {own[i]}, y[kResults];
#pragma unroll
      for (int k = 0; k < Operands::kCount; ++k) x[1 + k] = in[k][i];
      Function::apply(x, numbers, y);
#pragma unroll
      for (int k = 0; k < kResults; ++k) out[k][i] = y[k];
    }
  }

  // The first result, which this does not store.
  __device__ __forceinline__ Values transform(const Values& own, const Loaded& constants,
                                              const Loaded& others) const {
    Values out[kResults];
    evaluate(own, constants, others, out);
    return out[0];
  }

  // Leaves each result as it was stored, or as it would be if the pixel existed.
  __device__ __forceinline__ void store(Values (&out)[kResults], int pixel, Channels channels,
                                        bool exists = true) const {
    Results::for_each([&](auto result, int k) {
      if constexpr (!is_same_v<decltype(result), Unstored>) {
        using T = typename decltype(result)::Type;
        T* to = static_cast<T*>(results[k]) + int64_t{pixel} * result_pitches[k];
        const auto rounded = convert<T>(out[k]);
        if constexpr (result.kIsWhole) {
          store_pack_if(exists, to + channels.first, rounded);
        } else {
#pragma unroll
          for (int i = 0; i < kLanes; ++i) {
            if (exists && channels.first + i < channels.end) to[channels.first + i] = rounded[i];
          }
        }
        out[k] = convert<float>(rounded);
      }
    });
  }

  // As an epilogue.
  __device__ __forceinline__ Terms finish(const Values& own, const Loaded& constants,
                                          const Loaded& others, Place place, Channels channels,
                                          bool exists = true) const {
    Values out[kResults];
    evaluate(own, constants, others, out);
    store(out, place.pixel, channels, exists);
    return {out[0], out[kHasPair]};
  }

  __device__ __forceinline__ Terms finish(const Values& own, Place place, Channels channels) const {
    return finish(own, load_constants(channels), load_at(place, channels), place, channels);
  }
};

// In place of a prologue.
struct Nothing {
  int unused;
};

// A matrix product leaves each of four neighbouring lanes two of every eight columns. Given its
// pairs of four such groups, lane i gets all of group i. The whole warp must call this.
__device__ __forceinline__ Values gather_columns(Values pairs) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i & 2 * bit) continue;
      float &lower = pairs[i], &upper = pairs[i + 2 * bit];
      const float got = __shfl_xor_sync(~0u, is_upper ? lower : upper, bit);
      lower = is_upper ? got : lower;
      upper = is_upper ? upper : got;
    }
  }
  return pairs;
}

}  // namespace fusedconv::fused
