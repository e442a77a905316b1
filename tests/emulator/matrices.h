// The tensor cores, and the moves of their fragments.
#pragma once

#include "opcode.h"

namespace emulator {

constexpr int kWarpsInGroup = 4;
using Tile = u16[8][8];
using Row = std::array<u16, 16>;  // Along the sum's dimension. A shorter one ends in zeros.
using Rows = std::vector<Row>;

// `span` is the bytes of a swizzled row, and 16 for no swizzle.
inline u32 swizzle(u32 address, u32 span) { return address ^ (address >> 3 & (span - 16)); }

// A lane has two neighbours in one row.
inline void gather(Tile& tile, const u64* pairs) {
  for (int i = 0; i < kLanes; ++i) std::memcpy(&tile[i / 4][i % 4 * 2], &pairs[i], 4);
}
inline void scatter(const Tile& tile, u64* pairs) {
  for (int i = 0; i < kLanes; ++i) {
    u32 pair;
    std::memcpy(&pair, &tile[i / 4][i % 4 * 2], 4);
    pairs[i] = pair;
  }
}
inline void transpose(Tile& tile) {
  for (int r = 0; r < 8; ++r)
    for (int c = 0; c < r; ++c) std::swap(tile[r][c], tile[c][r]);
}

inline Rows rows_in_registers(Warp& w, int operand, int count) {
  Rows rows(count);
  for (int k = 0; k < w.parts(operand); ++k) {
    Tile tile;
    gather(tile, w.at(operand, k));
    for (int r = 0; r < 8; ++r)
      std::memcpy(&rows[8 * k % count + r][8 * k / count * 8], tile[r], 16);
  }
  return rows;
}

// Some rows of the operand that a descriptor names.
struct Described {
  u64 descriptor;
  bool is_transposed;
  int first, count;

  Rows read(Warp& w) const {
    if (descriptor >> 49 & 7) fail("the emulator knows no base offset in a descriptor");
    const auto field = [&](int at) { return u32(descriptor >> at & 0x3FFF) * 16; };
    const u32 span = std::array{16, 128, 64, 32}[descriptor >> 62];
    const u32 leading = field(16), stride = field(32);
    Rows rows(count);
    for (int top = 0; top < count; top += 8) {
      for (int half = 0; half < 2; ++half) {
        const u32 block = (first + top) / 8;
        const u32 offset = span == 16 ? block * stride + half * leading
                           : is_transposed
                               ? block * 16 % span + block * 16 / span * leading + half * stride
                               : block * stride + half * 16;
        Tile tile;
        for (int r = 0; r < 8; ++r)
          std::memcpy(tile[r], w.shared(swizzle(field(0) + offset + r * span, span), 16, 16), 16);
        if (is_transposed) transpose(tile);
        for (int r = 0; r < 8; ++r) std::memcpy(&rows[top + r][8 * half], tile[r], 16);
      }
    }
    return rows;
  }

  // The hardware may read at any time until the wait, so what has changed since becomes NaN.
  void spoil_changes(Warp& w, Rows& rows) const {
    const Rows now = read(w);
    for (int r = 0; r < count; ++r)
      if (rows[r] != now[r]) rows[r].fill(u16(kGarbage));
  }
};

inline std::array<float, 16> widen(const Row& row, Type::Kind kind) {
  std::array<float, 16> values{};
  if (kind == Type::kHalf) {
    for (int i = 0; i < 16; ++i) values[i] = from_half(row[i]);
  } else if (kind == Type::kBFloat) {
    for (int i = 0; i < 16; ++i) values[i] = from_bfloat(row[i]);
  } else {
    for (int i = 0; i < 8; ++i)
      values[i] = bit_cast<float>(u32(row[2 * i + 1]) << 16 | (row[2 * i] & 0xE000));
  }
  return values;
}

// A warp's 16 rows of sums, eight columns after eight.
struct Sums {
  std::vector<float> values;

  explicit Sums(int parts) : values(parts * kLanes) {}
  float& at(int part, int lane) { return values[part / 2 * 64 + lane * 2 + part % 2]; }
  void read(int part, const u64* row) {
    for (int i = 0; i < kLanes; ++i) at(part, i) = bit_cast<float>(u32(row[i]));
  }
  void write(int part, u64* row) {
    for (int i = 0; i < kLanes; ++i) row[i] = float_bits(at(part, i));
  }

  void add_product(const Rows& a, const Rows& b, Type::Kind kind, float sign) {
    using Eight = float __attribute__((vector_size(32)));
    std::array<float, 16> left[16];
    for (int r = 0; r < 16; ++r) left[r] = widen(a[r], kind);
    for (size_t first = 0; first < b.size(); first += 8) {
      float right[16][8];
      for (int c = 0; c < 8; ++c) {
        const auto column = widen(b[first + c], kind);
        for (int k = 0; k < 16; ++k) right[k][c] = column[k];
      }
      for (int r = 0; r < 16; ++r) {
        Eight sum = {}, term;
#pragma GCC unroll 16
        for (int k = 0; k < 16; ++k) std::memcpy(&term, right[k], 32), sum += left[r][k] * term;
        for (int c = 0; c < 8; ++c) values[first * 16 + r * 8 + c] += sign * sum[c];
      }
    }
  }
};

inline void multiply_in_warp(Warp& w, Type::Kind kind) {
  Sums sums(4);
  for (int k = 0; k < 4; ++k) sums.read(k, w.at(3, k));
  sums.add_product(rows_in_registers(w, 1, 16), rows_in_registers(w, 2, 8), kind, 1);
  for (int k = 0; k < 4; ++k) sums.write(k, w.at(0, k));
}

// One warp's share of a wgmma. Until it is awaited, its registers hold tickets: NaN to arithmetic,
// with the product's number and the register's place above that, where a move carries them along.
struct Product {
  static constexpr u64 kTicket = 0xA500'0000'7FFF'A5A5, kTicketBits = 0xFF00'0000'FFFF'FFFF;

  Sums sums;
  u16 number;
  u64 group;
  Type::Kind kind;
  float sign;
  Described left, right;
  Rows a, b;
  std::vector<std::pair<std::shared_ptr<Product>, int>> addends;  // Those that were tickets.
  bool is_done;

  u64 ticket(int part) const { return kTicket | u64(number) << 40 | u64(part) << 32; }

  static std::pair<std::shared_ptr<Product>, int> named_by(Warp& w, u64 ticket) {
    if ((ticket & kTicketBits) != kTicket || w.products.empty()) return {};
    const u16 position = (ticket >> 40) - w.products.front()->number;
    if (position >= w.products.size()) return {};
    return {w.products[position], u8(ticket >> 32)};
  }

  void finish(Warp& w) {
    if (std::exchange(is_done, true)) return;
    for (size_t k = 0; k < addends.size(); ++k) {
      const auto& [earlier, part] = addends[k];
      for (int i = 0; earlier && i < kLanes; ++i) sums.at(k, i) = earlier->sums.at(part, i);
    }
    addends.clear();
    left.spoil_changes(w, a);
    right.spoil_changes(w, b);
    sums.add_product(a, b, kind, sign);
  }
};

inline void begin_product(Warp& w, Type::Kind kind) {
  const int parts = w.parts(0), is_left_shared = w.parts(1) == 1;
  const int top = w.row(kWarpid)[0] % kWarpsInGroup * 16;
  const auto flag = [&](size_t at) { return at < w.now->operands.size() && w.at(at, 0)[0]; };
  const Described left{is_left_shared ? w[1][0] : 0, flag(6), top, 16 * is_left_shared};
  const Described right{w[2][0], flag(6 + is_left_shared), 0, 2 * parts};
  const auto product =
      std::make_shared<Product>(Product{Sums(parts),
                                        w.products_begun++,
                                        w.product_groups,
                                        kind,
                                        w[4][0] == w[5][0] ? 1.f : -1.f,
                                        left,
                                        right,
                                        is_left_shared ? left.read(w) : rows_in_registers(w, 1, 16),
                                        right.read(w),
                                        {},
                                        false});
  for (int k = 0; k < parts; ++k) {
    u64* row = w.at(0, k);
    if (w[3][0] & 1) {
      product->addends.push_back(Product::named_by(w, row[0]));
      if (!product->addends.back().first) product->sums.read(k, row);
    }
    std::fill_n(row, kLanes, product->ticket(k));
  }
  w.products.push_back(product);
}

// The four warps multiply together, so one's wait ends the reads of all.
inline void await_products(Warp& w) {
  const u64 groups = w.product_groups - std::min(w.product_groups, w[0][0]);
  const u64 first = w.row(kWarpid)[0] / kWarpsInGroup * kWarpsInGroup;
  if (first + kWarpsInGroup > w.block->warps) fail("wgmma needs a whole warpgroup");
  Warp* const warps = &w - (w.row(kWarpid)[0] - first);
  for (int i = 0; i < kWarpsInGroup; ++i) w.stalled |= warps[i].product_groups < groups;
  if (w.stalled) return;
  for (int i = 0; i < kWarpsInGroup; ++i)
    for (const auto& product : warps[i].products)
      if (product->group < groups) product->finish(warps[i]);
  if (w.products.empty() || w.products.front()->group >= groups) return;
  for (size_t i = 0; i < w.registers.size(); i += kLanes) {
    const auto [product, part] = Product::named_by(w, w.registers[i]);
    if (product && product->group < groups) product->sums.write(part, &w.registers[i]);
  }
  while (!w.products.empty() && w.products.front()->group < groups) w.products.pop_front();
}

inline Handler decode_product(Opcode& o, const Instruction& in) {
  if (o.take("fence")) return [](Warp&) {};
  if (o.take("commit_group")) return [](Warp& w) { ++w.product_groups; };
  if (o.take("wait_group")) return await_products;
  const bool is_tf32 = o.take("tf32") && o.take("tf32");
  if (o.types.empty() || o.types[0].kind != Type::kFloat) return {};
  if (!is_tf32 && !(o.types.at(1).is_float() && o.types[1].bits == 16)) return {};
  const Type::Kind kind = is_tf32 ? Type::kFloat : o.types[1].kind;
  const auto depth = [=](int pieces) { return "k" + std::to_string(pieces * (is_tf32 ? 4 : 8)); };
  if (o.take("mma_async")) {
    if (!o.take("m64n" + std::to_string(2 * in.operands[0].size()) + depth(2))) return {};
    return [=](Warp& w) { begin_product(w, kind); };
  }
  const size_t pieces = in.operands[2].size();
  if (!o.take("m16n8" + depth(pieces)) || !o.take("row") || !o.take("col") ||
      in.operands[1].size() != 2 * pieces || o.types.back().kind != Type::kFloat)
    return {};
  return [=](Warp& w) { multiply_in_warp(w, kind); };
}

inline Handler decode_fragment_move(Opcode& o) {
  const bool transposes = o.take("trans"), is_shared = o.take_shared(), loads = o.name[0] == 'l';
  if (!o.take("m8n8")) return {};
  if (o.name == "movmatrix") {
    return [](Warp& w) {
      Tile tile;
      gather(tile, w[1]);
      transpose(tile);
      scatter(tile, w[0]);
    };
  }
  o.ignore({"x1", "x2", "x4"});
  return [=](Warp& w) {
    u8* rows[kLanes];
    for (int i = 0; i < 8 * w.parts(!loads); ++i) {
      const u64 address = w.address(loads, i);
      if (!is_shared && address >> kSpaceShift != kShared) fail("access outside shared memory");
      rows[i] = w.shared(address, 16, 16);
    }
    for (int k = 0; k < w.parts(!loads); ++k) {
      Tile tile;
      if (loads) {
        for (int r = 0; r < 8; ++r) std::memcpy(tile[r], rows[8 * k + r], 16);
        if (transposes) transpose(tile);
        scatter(tile, w.at(0, k));
      } else {
        gather(tile, w.at(1, k));
        if (transposes) transpose(tile);
        for (int r = 0; r < 8; ++r) std::memcpy(rows[8 * k + r], tile[r], 16);
      }
    }
  };
}

inline Handler decode_matrix(Opcode& o, Instruction& in) {
  const bool is_product = o.name == "mma" || o.name == "wgmma";
  if (!is_product && o.name != "ldmatrix" && o.name != "stmatrix" && o.name != "movmatrix")
    return {};
  in.flow = Instruction::kCollective;
  o.ignore({"sync", "aligned"});
  const Handler run = is_product ? decode_product(o, in) : decode_fragment_move(o);
  if (!run) return {};
  return [=](Warp& w) {
    if (w.active != kAllLanes) fail("some of the warp's lanes have ended");
    run(w);
  };
}

}  // namespace emulator
