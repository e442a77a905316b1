// Decodes a program and schedules its warps. interpreter.py calls load() and run().
#include "collectives.h"
#include "tensor_copies.h"

namespace emulator {
namespace {

constexpr u64 kMostBranchesInATurn = 1 << 24;

struct Program {
  u64 registers, register_limit, local_bytes;
  std::vector<u8> variables;
  std::vector<std::array<u64, 2>> constants;  // A register and its value.
  std::vector<Instruction> code;
};

void decode(const std::string& opcode, Instruction& in) {
  for (size_t i = 0; i < std::min(in.operands.size(), in.first.size()); ++i)
    in.first[i] = in.operands[i].at(0);
  if (opcode == "bra" || opcode == "exit") {
    in.flow = opcode == "bra" ? Instruction::kBranch : Instruction::kExit;
    return;
  }
  static const std::function<Handler(Opcode&, Instruction&)> kDecoders[] = {
      decode_integer, decode_float,  decode_conversion,  decode_comparison,
      decode_memory,  decode_matrix, decode_tensor_copy, decode_collective};
  const Opcode whole(opcode);
  for (const auto& decoder : kDecoders) {
    Opcode rest = whole;
    in.flow = Instruction::kPlain;
    if ((in.run = decoder(rest, in)) && rest.is_understood()) return;
  }
  fail("unknown instruction: " + in.text);
}

void move_lanes(Warp& w, u32 lanes, u32 position) {
  for (; lanes; lanes &= lanes - 1) w.positions[__builtin_ctz(lanes)] = position;
}

u32 lanes_at(const Warp& w, u32 position) {
  u32 lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= u32(w.positions[i] == position) << i;
  return lanes & w.alive;
}

u32 earliest(const Warp& w, u32 lanes) {
  u32 position = ~0u;
  for (; lanes; lanes &= lanes - 1)
    position = std::min(position, w.positions[__builtin_ctz(lanes)]);
  return position;
}

// Runs the active lanes from `at` until they part, wait, end or reach `stop`. Returns those of the
// warp that now wait, given those that did.
u32 run_lanes(Warp& w, const Program& program, u32 at, u32 stop, u32 waiting, u64& branches) {
  for (; at < stop; ++at, w.cluster->progressed = true) {
    const Instruction& in = *(w.now = &program.code[at]);
    w.cluster->instructions += __builtin_popcount(w.active);
    if (in.flow == Instruction::kPlain) {
      in.run(w);
    } else if (in.flow == Instruction::kBranch) {
      if (++branches > kMostBranchesInATurn) fail("deadlock: a loop that never waits or ends");
      const u32 truths = in.operands.size() > 1 ? ballot(w, w[1]) : 0;
      const u32 taken = in.first[2] ? truths : w.active & ~truths;
      if (taken == w.active) {
        at = in.first[0] - 1;
      } else if (taken) {
        move_lanes(w, taken, in.first[0]);
        w.active &= ~taken;
        stop = 0;
      }
    } else if (in.flow == Instruction::kExit) {
      w.each([&](int i) {
        if (!w.bulk_stores[i].copies.empty()) fail("a thread ends before its stores are read");
      });
      w.block->live_warps -= (w.alive &= ~w.active) == 0;
      w.cluster->progressed = true;
      return 0;
    } else {
      move_lanes(w, w.active, at);
      const u32 own = w.active;
      if (in.flow == Instruction::kCollective) {
        const u32 members = w.alive & (in.members < 0 ? kAllLanes : w.row(in.members)[w.leader()]);
        if (!(members >> w.leader() & 1)) fail("a lane is not in its own mask");
        if (members & ~lanes_at(w, at)) return waiting | (own & members);
        w.active = members;
      }
      w.stalled = false;
      in.run(w);
      if (w.stalled) return waiting | w.active;
      waiting &= ~w.active;
      if (w.active != own) stop = 0;
    }
  }
  move_lanes(w, w.active, at);
  return waiting;
}

// Until all its lanes wait or have ended. The earliest lanes go first, so that they meet again.
void run_warp(Warp& w, const Program& program) {
  u64 branches = 0;
  for (u32 waiting = 0, ready; (ready = w.alive & ~waiting);) {
    u32 at, stop = ~0u;
    if (w.cluster->reverse) {
      const int last = bit_length(ready) - 1;
      at = w.positions[last];
      w.active = 1u << last;
    } else {
      at = earliest(w, ready);
      w.active = lanes_at(w, at) & ready;
      stop = earliest(w, ready & ~w.active);
    }
    waiting = run_lanes(w, program, at, stop, waiting, branches);
  }
}

using Sides = std::array<u64, 3>;

void start_warp(Warp& w, const Program& program, const Sides& grid, const Sides& block, u64 index,
                u64 warp) {
  w.registers.assign(program.registers * kLanes, kGarbage);
  w.locals.resize(program.local_bytes * kLanes);
  spoil(w.locals.data(), w.locals.size());
  for (const auto& [constant, value] : program.constants)
    std::fill_n(w.row(constant), kLanes, value);
  w.alive = low_bits(std::min<u64>(block[0] * block[1] * block[2] - warp * kLanes, kLanes));
  w.has_arrived = false;
  w.register_limit = program.register_limit;
  w.copies = w.bulk_stores = {};
  w.products.clear();
  w.products_begun = w.product_groups = 0;
  move_lanes(w, kAllLanes, 0);
  const u32 ranks = w.cluster->blocks.size();
  for (int i = 0; i < kLanes; ++i) {
    u64 thread = warp * kLanes + i, place = index;
    for (int d = 0; d < 3; thread /= block[d], place /= grid[d], ++d) {
      w.row(kTid + d)[i] = thread % block[d], w.row(kNtid + d)[i] = block[d];
      w.row(kCtaid + d)[i] = place % grid[d], w.row(kNctaid + d)[i] = grid[d];
    }
    w.row(kLaneid)[i] = i, w.row(kWarpid)[i] = warp, w.row(kLowerLanes)[i] = low_bits(i);
    w.row(kRank)[i] = index % ranks, w.row(kRanks)[i] = ranks;
    w.row(kClusterid)[i] = index % grid[0] / ranks, w.row(kClusters)[i] = grid[0] / ranks;
  }
}

std::string place_of(Warp& w) {
  const auto block = [&](int d) { return std::to_string(w.row(kCtaid + d)[0]); };
  return "\n  block (" + block(0) + ", " + block(1) + ", " + block(2) + "), warp " +
         std::to_string(w.row(kWarpid)[0]) + ": " + w.now->text;
}

void run_cluster(Cluster& cluster, std::vector<Warp>& warps, const Program& program) {
  do {
    cluster.progressed = false;
    for (size_t i = 0; i < warps.size(); ++i) {
      Warp& w = warps[cluster.reverse ? warps.size() - 1 - i : i];
      try {
        run_warp(w, program);
      } catch (const std::exception& error) {
        fail(error.what() + place_of(w));
      }
    }
  } while (cluster.progressed);
  std::string stuck;
  for (Warp& w : warps) stuck += w.alive ? place_of(w) : "";
  if (!stuck.empty()) fail("deadlock" + stuck);
  if (!cluster.loads.empty()) fail("a block ends before its loads are awaited");
}

// Returns the message of what `work` throws, or null.
template <class Work>
const char* error_of(Work work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

extern "C" const char* load(const u64* words, const char* texts, const u8* variables,
                            Program** loaded) {
  return error_of([&] {
    auto program = std::make_unique<Program>();
    program->registers = *words++;
    program->register_limit = *words++;
    program->local_bytes = *words++;
    program->variables.assign(variables, variables + *words++);
    program->constants.resize(*words++);
    for (auto& constant : program->constants) constant = {*words++, *words++};
    std::istringstream lines(texts);
    for (std::string opcode; std::getline(lines, opcode);) {
      Instruction& in = program->code.emplace_back();
      std::getline(lines, in.text);
      in.operands.resize(*words++);
      for (auto& operand : in.operands) {
        operand.resize(*words++);
        for (int& each : operand) each = *words++;
      }
      decode(opcode, in);
    }
    *loaded = program.release();
  });
}

extern "C" const char* run(const Program* program, const u64* words, const u8* parameters,
                           u64* instructions) {
  return error_of([&] {
    const Sides grid{*words++, *words++, *words++}, block{*words++, *words++, *words++};
    const u64 ranks = *words++, shared_end = *words++;
    Cluster cluster;
    cluster.reverse = *words++;
    cluster.parameters.assign(parameters, parameters + *words++);
    cluster.ranges.resize(*words++);
    for (auto& range : cluster.ranges) range = {*words++, *words++};
    cluster.variables = program->variables;
    cluster.blocks.resize(ranks);
    const u64 per_block = (block[0] * block[1] * block[2] + kLanes - 1) / kLanes;
    const u64 clusters = grid[0] * grid[1] * grid[2] / ranks;
    std::vector<u8> garbage(shared_end);
    spoil(garbage.data(), garbage.size());
    std::vector<Warp> warps(ranks * per_block);
    for (u64 turn = 0; turn < clusters; ++turn) {
      const u64 first = ranks * (cluster.reverse ? clusters - 1 - turn : turn);
      cluster.barrier = {};
      for (Block& each : cluster.blocks) each = {garbage, {}, u32(per_block), u32(per_block), 0};
      for (u64 i = 0; i < warps.size(); ++i) {
        warps[i].cluster = &cluster;
        warps[i].block = &cluster.blocks[i / per_block];
        start_warp(warps[i], *program, grid, block, first + i / per_block, i % per_block);
      }
      run_cluster(cluster, warps, *program);
    }
    *instructions = cluster.instructions;
  });
}

}  // namespace emulator
