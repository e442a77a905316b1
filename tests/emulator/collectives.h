// What a warp's lanes do together: shuffles, votes and barriers.
#pragma once

#include "memory.h"

namespace emulator {

inline u32 ballot(Warp& w, const u64* predicate) {
  u32 lanes = 0;
  if (w.active != kAllLanes) {
    w.each([&](int i) { lanes |= u32(predicate[i] & 1) << i; });
  } else {
    for (int i = 0; i < kLanes; ++i) lanes |= u32(predicate[i] & 1) << i;
  }
  return lanes;
}

inline Handler decode_shuffle(Opcode& o) {
  enum { kUp, kDown, kButterfly };
  const int mode = o.choose({"up", "down", "bfly", "idx"});
  return [=](Warp& w) {
    u64 values[kLanes];
    for (int i = 0; i < kLanes; ++i) values[i] = w.active >> i & 1 ? w[1][i] : kGarbage;
    w.each([&, inside = w.at(0, 1)](int i) {
      const int b = w[2][i] & 31, segment = w[3][i] >> 8 & 31;
      const int limit = (i & segment) | (w[3][i] & 31 & ~segment);
      const int from = mode == kUp          ? i - b
                       : mode == kDown      ? i + b
                       : mode == kButterfly ? i ^ b
                                            : (i & segment) | (b & ~segment);
      const bool is_inside = mode == kUp ? from >= limit : from <= limit;
      w[0][i] = values[is_inside ? from : i];
      inside[i] = is_inside;
    });
  };
}

inline Handler decode_vote(Opcode& o) {
  const int mode = o.choose({"ballot", "any", "all", "uni"});
  return [=](Warp& w) {
    const u32 yes = ballot(w, w[1]), all = yes == w.active;
    const u32 result = std::array<u32, 4>{yes, yes != 0, all, all || !yes}.at(mode);
    w.each([&](int i) { w[0][i] = result; });
  };
}

inline Handler decode_block_barrier(Opcode& o, const Instruction& in) {
  const bool waits = !o.take("arrive");
  const int reduction = o.take("red") ? o.choose({"popc", "or", "and"}) : -1;
  const int at = reduction >= 0;
  const bool has_count = int(in.operands.size()) > 1 + 2 * at;
  return [=](Warp& w) {
    Barrier& barrier = w.block->barriers.at(u32(w[at][w.leader()]));
    const u32 expected = has_count ? u32(w[at + 1][w.leader()]) / kLanes : w.block->live_warps;
    const bool arrives = !w.has_arrived;
    if (arrives) {
      ++barrier.arrived;
      barrier.threads += __builtin_popcount(w.active);
      if (at) barrier.votes += __builtin_popcount(ballot(w, w[2 + has_count]));
      w.generation = barrier.generation;
      w.cluster->progressed = true;
    }
    barrier.release_at(expected);
    // The last to arrive stalls too, so that the warps go on in their order.
    w.stalled = w.has_arrived = waits && (arrives || barrier.generation == w.generation);
    if (w.stalled || !at) return;
    const u32 votes = barrier.last_votes;
    const std::array<u32, 3> results{votes, votes != 0, votes == barrier.last_threads};
    w.each([&](int i) { w[0][i] = results.at(reduction); });
  };
}

inline Handler decode_cluster_barrier(Opcode& o) {
  o.ignore({"release", "acquire", "relaxed"});
  if (o.choose({"arrive", "wait"}) == 0) {
    return [](Warp& w) {
      w.cluster_generation = w.cluster->barrier.generation;
      ++w.cluster->barrier.arrived;
    };
  }
  return [](Warp& w) {
    u32 warps = 0;
    for (const Block& block : w.cluster->blocks) warps += block.live_warps;
    w.cluster->barrier.release_at(warps);
    w.stalled = w.cluster->barrier.generation == w.cluster_generation;
  };
}

// A warp gets more registers only once others have given them up.
inline Handler decode_register_limit(Opcode& o) {
  const bool grows = o.choose({"inc", "dec"}) == 0;
  return [=](Warp& w) {
    const int more = w[0][0] - w.register_limit;
    if (grows ? more < 0 : more > 0) fail("setmaxnreg goes the wrong way");
    if ((w.stalled = more > int(w.block->spare_registers))) return;
    w.block->spare_registers -= more;
    w.register_limit += more;
  };
}

inline Handler decode_collective(Opcode& o, Instruction& in) {
  const std::string& name = o.name;
  if (name == "activemask") return [](Warp& w) { w.each([&](int i) { w[0][i] = w.active; }); };
  in.flow = Instruction::kCollective;
  o.ignore({"sync", "aligned"});
  if (name == "setmaxnreg") return decode_register_limit(o);
  if ((name == "bar" || name == "barrier") && !o.take("warp")) {
    o.take("cta");
    return o.take("cluster") ? decode_cluster_barrier(o) : decode_block_barrier(o, in);
  }
  if (!in.operands.empty()) in.members = in.operands.back()[0];
  if (name == "bar") return [](Warp&) {};
  if (name == "shfl") return decode_shuffle(o);
  if (name == "vote") return decode_vote(o);
  if (name == "elect") {
    return [](Warp& w) {
      w.each([&](int i) { w[0][i] = w.leader(), w.at(0, 1)[i] = i == w.leader(); });
    };
  }
  if (const auto update = name == "redux" ? decode_update(o) : nullptr) {
    return [=](Warp& w) {
      u64 total = w[1][w.leader()];
      w.each([&](int i) { total = i == w.leader() ? total : update(total, w[1][i], 0); });
      w.each([&](int i) { w[0][i] = total; });
    };
  }
  return {};
}

}  // namespace emulator
