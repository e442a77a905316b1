// The state of a cluster of blocks, and its memory with the checks on each access.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace emulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0u;
constexpr u64 kGarbage = 0x7FFF7FFF7FFF7FFF;  // NaN in every format.

// A generic address has its space in the top bits. These and the registers follow ptx.py.
enum Space : u64 { kGlobal, kShared, kParameters, kLocal, kVariables };
constexpr int kSpaceShift = 60;
constexpr int kRankShift = 24;  // Of a block's rank plus one, in an address that mapa made.
constexpr u32 kSharedStart = 1024;
enum Special { kSink, kTid, kNtid = 4, kCtaid = 7, kNctaid = 10, kLaneid = 13 };
enum { kWarpid = kLaneid + 1, kLowerLanes, kRank, kRanks, kClusterid, kClusters };

[[noreturn]] inline void fail(const std::string& why) { throw std::runtime_error(why); }

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline u32 in_block(u32 address, u8 rank) {
  return address % (1 << kRankShift) | u32(u8(rank + 1)) << kRankShift;
}

inline void spoil(u8* bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) bytes[i] = i % 2 ? 0x7F : 0xFF;
}

struct Product;
struct Warp;
using Handler = std::function<void(Warp&)>;

struct Instruction {
  enum Flow { kPlain, kBranch, kExit, kMayStall, kCollective } flow = kPlain;
  int members = -1;            // The register with a collective's lanes, unless it takes them all.
  std::array<int, 6> first{};  // Each operand's first register.
  Handler run;
  std::vector<std::vector<int>> operands;
  std::string text;
};

struct Barrier {
  u32 arrived = 0, generation = 0;  // It counts warps.
  u32 threads = 0, votes = 0, last_threads = 0, last_votes = 0;

  void release_at(u32 expected) {
    if (arrived < expected) return;
    *this = {0, generation + 1, 0, 0, threads, votes};
  }
};

// Copies that a thread has begun. A wait runs all but the latest groups.
struct CopyGroups {
  std::vector<std::function<void()>> copies;
  std::vector<size_t> ends;

  void commit() { ends.push_back(copies.size()); }
  void wait(size_t pending) {
    if (ends.size() <= pending) return;
    const size_t done = ends[ends.size() - pending - 1];
    for (size_t i = 0; i < done; ++i) copies[i]();
    copies.erase(copies.begin(), copies.begin() + done);
    ends.erase(ends.begin(), ends.end() - pending);
    for (size_t& end : ends) end -= done;
  }
};

struct Block {
  std::vector<u8> shared;
  std::array<Barrier, 16> barriers;
  u32 warps, live_warps;
  u32 spare_registers;  // That setmaxnreg has freed, for each lane.
};

struct Load {
  u8* barrier;
  std::function<void()> land;
};

struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
  std::vector<Load> loads;
  std::vector<u8> parameters, variables;
  std::vector<std::array<u64, 2>> ranges;  // Of global memory. The latest used comes first.
  bool reverse, progressed;
  u64 instructions = 0;

  u8* global(u64 address, u32 bytes) {
    for (auto& range : ranges) {
      if (address < range[0] || address + bytes > range[1]) continue;
      if (&range != &ranges[0]) std::swap(range, ranges[0]);
      return reinterpret_cast<u8*>(address);
    }
    fail("access outside every tensor");
  }
};

struct Warp {
  Cluster* cluster;
  Block* block;
  std::vector<u64> registers;  // For each register, its value in each lane.
  std::vector<u8> locals;
  const Instruction* now;
  u32 alive, active;
  u32 positions[kLanes];
  bool carries[kLanes];
  bool stalled;  // Set by an instruction that must be tried again.
  bool has_arrived;
  u32 generation, cluster_generation;  // Of the barriers when it arrived.
  u32 register_limit;
  std::array<CopyGroups, kLanes> copies, bulk_stores;
  std::deque<std::shared_ptr<Product>> products;  // That it has not awaited.
  u16 products_begun;
  u64 product_groups;

  u64* row(int index) { return &registers[size_t(index) * kLanes]; }
  u64* operator[](int operand) { return row(now->first[operand]); }
  u64* at(int operand, int part) { return row(part < parts(operand) ? list(operand)[part] : 0); }
  const std::vector<int>& list(int operand) const { return now->operands.at(operand); }
  int parts(int operand) const { return list(operand).size(); }
  u64 address(int operand, int lane) { return at(operand, 0)[lane] + at(operand, 1)[lane]; }
  int leader() const { return __builtin_ctz(active); }

  template <class F>
  void each(F f) {
    for (u32 left = active; left; left &= left - 1) f(__builtin_ctz(left));
  }

  // Sets the first operand from the next four.
  template <class F>
  void compute(F f) {
    u64* d = (*this)[0];
    const u64 *a = (*this)[1], *b = (*this)[2], *c = (*this)[3], *e = (*this)[4];
    if (active != kAllLanes) return each([&](int i) { d[i] = f(a[i], b[i], c[i], e[i]); });
#pragma GCC ivdep
    for (int i = 0; i < kLanes; ++i) d[i] = f(a[i], b[i], c[i], e[i]);
  }

  u8* shared(u32 address, u32 bytes, u32 alignment) {
    if (address & (alignment - 1)) fail("misaligned access to shared memory");
    const u32 rank = address >> kRankShift, offset = address % (1 << kRankShift);
    if (offset < kSharedStart || offset + bytes > block->shared.size() ||
        (rank && rank > cluster->blocks.size()))
      fail("access outside shared memory");
    Block& owner = rank ? cluster->blocks[rank - 1] : *block;
    if (&owner != block && owner.live_warps == 0) fail("access to a block that has ended");
    return &owner.shared[offset];
  }

  u8* generic(u64 address, u32 bytes, int lane) {
    if (address & (bytes - 1)) fail("misaligned access");
    const u64 offset = address % (u64{1} << kSpaceShift);
    const auto within = [&](u8* start, size_t size, const char* what) {
      if (offset + bytes > size) fail(std::string("access outside ") + what);
      return start + offset;
    };
    switch (address >> kSpaceShift) {
      case kShared:
        return shared(offset, bytes, bytes);
      case kParameters:
        return within(cluster->parameters.data(), cluster->parameters.size(), "the parameters");
      case kVariables:
        return within(cluster->variables.data(), cluster->variables.size(), "the variables");
      case kLocal:
        return within(locals.data() + locals.size() / kLanes * lane, locals.size() / kLanes,
                      "local memory");
      default:
        return cluster->global(address, bytes);
    }
  }
};

}  // namespace emulator
