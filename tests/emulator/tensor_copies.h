// The tensor memory accelerator, and the barriers in shared memory that await it.
#pragma once

#include "matrices.h"
#include "memory.h"

namespace emulator {

struct MemoryBarrier {
  u16 expected, pending;
  int32_t bytes : 31;
  u32 parity : 1;

  static MemoryBarrier at(const u8* place) {
    MemoryBarrier b;
    std::memcpy(&b, place, sizeof(b));
    if (b.expected == u16(kGarbage)) fail("a barrier that nothing has initialised");
    return b;
  }
  static void update(u8* place, int arrivals, int bytes) {
    MemoryBarrier b = at(place);
    if (arrivals > b.pending) fail("more arrivals than the barrier expects");
    b.pending -= arrivals;
    b.bytes += bytes;
    if (b.pending == 0 && b.bytes == 0) b.pending = b.expected, b.parity ^= 1;
    std::memcpy(place, &b, sizeof(b));
  }
  static bool is_over(const u8* place, u32 parity) { return at(place).parity != parity % 2; }
};
static_assert(sizeof(MemoryBarrier) == 8);

// Loads land only once a thread cannot go on without them.
inline void await_phase(Warp& w, int lane) {
  u8* barrier = w.shared(w.address(1, lane), 8, 8);
  auto& loads = w.cluster->loads;
  for (size_t i = 0; i < loads.size() && !MemoryBarrier::is_over(barrier, w[2][lane]); ++i) {
    if (loads[i].barrier != barrier) continue;
    loads[i].land();
    loads.erase(loads.begin() + i--);
    w.cluster->progressed = true;
  }
  w.stalled |= !(w[0][lane] = MemoryBarrier::is_over(barrier, w[2][lane]));
}

inline Handler decode_memory_barrier(Opcode& o, Instruction& in) {
  o.ignore({"release", "acquire", "relaxed", "cta", "cluster"});
  o.take_shared();
  if (o.take("inval"))
    return [](Warp& w) { w.each([&](int i) { spoil(w.shared(w.address(0, i), 8, 8), 8); }); };
  if (o.take("init")) {
    return [](Warp& w) {
      w.each([&](int i) {
        const MemoryBarrier fresh{u16(w[1][i]), u16(w[1][i]), 0, 0};
        std::memcpy(w.shared(w.address(0, i), 8, 8), &fresh, 8);
      });
    };
  }
  if (o.choose({"try_wait", "test_wait"}) >= 0) {
    o.take("parity");  // The state that an arrival returns is its phase's parity.
    in.flow = Instruction::kMayStall;
    return [](Warp& w) { w.each([&](int i) { await_phase(w, i); }); };
  }
  const int arrives = o.take("arrive"), expects = o.take("expect_tx");
  const bool has_count = !expects && in.operands.size() > 2;
  return [=](Warp& w) {
    w.each([&](int i) {
      u8* barrier = w.shared(w.address(arrives, i), 8, 8);
      const int number = w[arrives + 1][i];
      if (arrives) w[0][i] = MemoryBarrier::at(barrier).parity;
      MemoryBarrier::update(barrier, has_count ? number : arrives, expects ? number : 0);
    });
  };
}

// Hands a thread's cp.async copies to a barrier, which then arrives for them.
inline void arrive_after_copies(Warp& w, int lane, bool is_counted) {
  u8* barrier = w.shared(w.address(0, lane), 8, 8);
  if (!is_counted) MemoryBarrier::update(barrier, -1, 0);
  CopyGroups& groups = w.copies[lane];
  const auto copies = std::make_shared<CopyGroups>();
  copies->copies.swap(groups.copies);
  copies->commit();
  groups.copies.assign(copies->copies.size(), [copies] { copies->wait(0); });
  w.cluster->loads.push_back(
      {barrier, [=] { copies->wait(0), MemoryBarrier::update(barrier, 1, 0); }});
}

// As tensor_maps.py encodes it.
struct TensorMap {
  u64 data, strides[4];
  u32 last[5];  // Each size less one.
  int16_t box[5], steps[5], lower[3], upper[3], rank, window_pixels, swizzle_span, element_bytes;

  using Point = std::array<i64, 5>;

  i64 size(int d) const { return i64(last[d]) + 1; }

  std::vector<Point> rows_of_box(const Point& corner) const {
    std::vector<Point> rows;
    for (Point at = corner;;) {
      rows.push_back(at);
      int d = 1;
      for (; d < rank && (at[d] += steps[d]) >= corner[d] + box[d]; ++d) at[d] = corner[d];
      if (d == rank) return rows;
    }
  }

  std::vector<Point> rows_of_windows(Point at, const Point& tap) const {
    const auto is_past = [&](int d) { return at[d] >= size(d) + upper[d - 1]; };
    for (int d = 1; d < rank - 1; ++d) {
      if (at[d] < lower[d - 1] || is_past(d)) fail("im2col starts outside its bounding box");
      if (tap[d] >> 16 / (rank - 2)) fail("an offset of im2col is too large");
    }
    std::vector<Point> rows(window_pixels);
    for (Point& row : rows) {
      for (int d = 0; d < rank; ++d) row[d] = at[d] + tap[d];
      int d = 1;
      for (; d < rank - 1 && (at[d] += steps[d], is_past(d)); ++d) at[d] = lower[d - 1];
      if (d == rank - 1) ++at[d];
    }
    return rows;
  }
};

// Sixteen bytes of shared memory, of which the first `bytes` have a place in the tensor.
struct Piece {
  u32 shared;
  u8* global;
  int bytes;
};
using Pieces = std::vector<Piece>;

inline Pieces pieces_of_run(Warp& w, int lane, bool loads) {
  const u32 bytes = w[2][lane];
  const u64 start = w.address(loads, lane);
  if ((start | bytes) % 16) fail("misaligned access: a bulk copy takes multiples of 16 bytes");
  Pieces pieces;
  for (u32 i = 0; i < bytes; i += 16)
    pieces.push_back({u32(w.address(!loads, lane) + i), w.cluster->global(start + i, 16), 16});
  return pieces;
}

inline Pieces pieces_of_tensor(Warp& w, int lane, bool loads, bool is_im2col) {
  const int tensor = loads, rank = w.parts(tensor) - 1;
  if (w[tensor][lane] % 64) fail("misaligned tensor map");
  std::array<u8, 128> encoded;
  for (int i : {0, 64}) std::memcpy(&encoded[i], w.generic(w[tensor][lane] + i, 64, lane), 64);
  const auto map = bit_cast<TensorMap>(encoded);
  if (!map.data || map.rank != rank || is_im2col != (map.window_pixels != 0))
    fail("the tensor map is null, or is not of this instruction's kind");
  TensorMap::Point corner{}, tap{};
  for (int d = 0; d < rank; ++d) corner[d] = int(w.at(tensor, d + 1)[lane]);
  for (int d = 1; is_im2col && loads && d < rank - 1; ++d) tap[d] = u16(w.at(3, d - 1)[lane]);
  const i64 left = corner[0] * map.element_bytes, width = map.size(0) * map.element_bytes;
  if (left % 16) fail("misaligned access: a box must start at a multiple of 16 bytes");
  if (!loads && *std::min_element(corner.begin(), corner.end()) < 0)
    fail("a store's box must not start before the tensor");
  u32 address = w.address(!loads, lane);
  if (address % 128) fail("misaligned access: a tile must start at a multiple of 128 bytes");
  Pieces pieces;
  for (const auto& row : is_im2col ? map.rows_of_windows(corner, tap) : map.rows_of_box(corner)) {
    u64 start = map.data;
    bool is_inside = true;
    for (int d = 1; d < rank; ++d) {
      is_inside &= 0 <= row[d] && row[d] < map.size(d);
      start += row[d] * map.strides[d - 1];
    }
    for (i64 x = left; x < left + map.box[0] * map.element_bytes; x += 16, address += 16) {
      const int bytes = is_inside && x >= 0 ? std::clamp<i64>(width - x, 0, 16) : 0;
      u8* global = bytes ? w.cluster->global(start + x, bytes) : nullptr;
      pieces.push_back({swizzle(address, map.swizzle_span), global, bytes});
    }
  }
  return pieces;
}

// Into the block of this rank, or as the addresses say if that is negative.
inline void begin_load(Warp& w, const Pieces& pieces, u32 barrier_address, int rank) {
  const auto place = [&](u32 address, u32 bytes) {
    return w.shared(rank < 0 ? address : in_block(address, rank), bytes, bytes);
  };
  std::vector<u8*> targets;
  for (const Piece& piece : pieces) spoil(targets.emplace_back(place(piece.shared, 16)), 16);
  u8* barrier = place(barrier_address, 8);
  const auto land = [=] {
    for (size_t i = 0; i < pieces.size(); ++i)
      std::fill(std::copy_n(pieces[i].global, pieces[i].bytes, targets[i]), targets[i] + 16, 0);
    MemoryBarrier::update(barrier, 0, -16 * int(pieces.size()));
  };
  w.cluster->loads.push_back({barrier, land});
}

// The hardware may read at any time until the wait, so what has changed since becomes NaN.
inline void begin_store(Warp& w, int lane, const Pieces& pieces) {
  std::vector<std::array<u8, 16>> before(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i)
    std::memcpy(&before[i], w.shared(pieces[i].shared, 16, 16), 16);
  w.bulk_stores[lane].copies.push_back([=, &w] {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const auto [shared, global, bytes] = pieces[i];
      const u8* now = w.shared(shared, 16, 16);
      std::copy_n(now, bytes, global);
      if (std::memcmp(now, &before[i], bytes)) spoil(global, bytes);
    }
  });
}

inline Handler decode_tensor_copy(Opcode& o, Instruction& in) {
  if (o.name == "mbarrier") return decode_memory_barrier(o, in);
  if (o.name != "cp" || !o.take("async")) return {};
  if (o.take("mbarrier") && o.take("arrive") && o.take_shared()) {
    const bool is_counted = o.take("noinc");
    return [=](Warp& w) { w.each([&](int i) { arrive_after_copies(w, i, is_counted); }); };
  }
  if (!o.take("bulk")) return {};
  if (o.take("prefetch")) return o.ignore_all(), [](Warp&) {};
  if (o.take("commit_group"))
    return [](Warp& w) { w.each([&](int i) { w.bulk_stores[i].commit(); }); };
  if (o.take("wait_group")) {
    o.take("read");
    return [](Warp& w) { w.each([&](int i) { w.bulk_stores[i].wait(w[0][i]); }); };
  }
  if (!o.take_shared() || !o.take("global")) return {};
  o.ignore({"1d", "2d", "3d", "4d", "5d", "tile"});
  const bool is_tensor = o.take("tensor"), is_im2col = o.choose({"im2col", "im2col_no_offs"}) >= 0;
  const bool loads = o.choose({"mbarrier::complete_tx::bytes", "bulk_group"}) == 0;
  const int receivers = o.take("multicast::cluster") ? in.operands.back()[0] : -1;
  return [=](Warp& w) {
    w.each([&](int i) {
      const Pieces pieces =
          is_tensor ? pieces_of_tensor(w, i, loads, is_im2col) : pieces_of_run(w, i, loads);
      if (!loads) return begin_store(w, i, pieces);
      const u32 barrier = w.address(is_tensor ? 2 : 3, i);
      if (receivers < 0) return begin_load(w, pieces, barrier, -1);
      for (int rank = 0; rank < 16; ++rank)
        if (w.row(receivers)[i] >> rank & 1) begin_load(w, pieces, barrier, rank);
    });
  };
}

}  // namespace emulator
