// A ring of slots in shared memory, which one thread fills and several warps read.
// Both sides walk the slots in the same order.
#pragma once

#include "fusedconv/hopper/copies.cuh"

namespace fusedconv::hopper {

constexpr int kSlots = 12, kSlotRows = 128, kSlotBytes = kSlotRows * kRowBytes;

class Ring {
 public:
  static constexpr int kBarriers = 2 * kSlots;

  __device__ Ring(uint32_t base, Barrier barriers)
      : base_(base), full_(barriers), empty_(full_[kSlots]) {}

  __device__ void init(int slot, int consumer_warps) const {
    full_[slot].init(1);
    empty_[slot].init(consumer_warps);
  }

  template <class Load>
  __device__ __forceinline__ void fill(int rows, Load&& load) {
    empty_[slot_].wait(parity_ ^ 1);
    full_[slot_].arrive_expecting(rows * kRowBytes);
    load(base_ + slot_ * kSlotBytes, full_[slot_]);
    advance();
  }

  __device__ __forceinline__ void fill(const Tiles& tiles, int rows, int channel, int row) {
    fill(rows, [&](uint32_t to, Barrier done) { tiles.load(to, done, channel, row); });
  }

  // A weight's two slots must adjoin, so near the ring's end they come before the pixels' slot.
  template <int Filters>
  __device__ __forceinline__ bool is_weight_first() const {
    return Filters > kSlotRows && slot_ == kSlots - 2;
  }

  __device__ __forceinline__ uint32_t take() {
    full_[slot_].wait(parity_);
    const uint32_t address = base_ + slot_ * kSlotBytes;
    advance();
    return address;
  }

  // Gives back the slots that this warp has held longest.
  __device__ __forceinline__ void release(int count) {
    __syncwarp();
    const int lane = threadIdx.x % kWarpSize, slot = oldest_ + lane;
    if (lane < count) empty_[slot < kSlots ? slot : slot - kSlots].arrive();
    oldest_ += oldest_ + count < kSlots ? count : count - kSlots;
  }

 private:
  __device__ __forceinline__ void advance() {
    if (++slot_ < kSlots) return;
    slot_ = 0;
    parity_ ^= 1;
  }

  uint32_t base_;
  Barrier full_, empty_;
  int slot_ = 0, parity_ = 0, oldest_ = 0;
};

// A weight of this many filters takes kCount slots a step.
template <int Filters>
struct Parts {
  static constexpr int kRows = Filters < kSlotRows ? Filters : kSlotRows;
  static constexpr int kCount = ceil_div(Filters, kSlotRows);
};

}  // namespace fusedconv::hopper
