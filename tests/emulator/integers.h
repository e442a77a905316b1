// Integer arithmetic, logic and moves. A result may have garbage above its type's bits.
#pragma once

#include "opcode.h"

namespace emulator {

#define EMULATE(expression) \
  Handler(                  \
      [=](Warp& w) { w.compute([=](u64 a, u64 b, u64 c, u64 e) -> u64 { return expression; }); })

using i128 = __int128;

inline i128 value_of(Type t, u64 x) {
  return t.kind == Type::kSigned ? i128(i64(t.extend(x))) : i128(t.extend(x));
}

inline u64 high_product(Type t, u64 a, u64 b) {
  return static_cast<unsigned __int128>(value_of(t, a)) * value_of(t, b) >> t.bits;
}

inline u32 permute(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> (selectors & 7) * 8;
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline u64 look_up(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int i = 0; i < 8; ++i)
    result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

inline u64 low_bits(u32 count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

inline u64 extract(Type t, u64 a, u8 start, u8 length) {
  const u64 field = value_of(t, a) >> std::min<int>(start, 64);
  return length ? Type{t.kind, std::min<int>(length, 64)}.extend(field) : 0;
}

inline u64 insert(u64 field, u64 into, u8 start, u8 length) {
  return start < 64 ? (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start
                    : into;
}

inline int bit_length(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }

inline u64 reverse_bits(u64 x, int bits) {
  u64 result = 0;
  for (int i = 0; i < bits; ++i) result = result << 1 | (x >> i & 1);
  return result;
}

// Packs or unpacks a list in braces.
inline Handler decode_move(Type t, const Instruction& in) {
  const int results = in.operands[0].size(), count = std::max<int>(results, in.operands[1].size());
  if (count == 1) return EMULATE(a);
  const int bits = t.bits / count;
  return [=](Warp& w) {
    if (results == 1) {
      const u64 *a = w.at(1, 0), *b = w.at(1, 1), *c = w.at(1, 2), *e = w.at(1, 3);
      return w.each([&, d = w[0], mask = low_bits(bits)](int i) {
        const u64 rest = count == 4 ? (c[i] & mask) << 2 * bits | e[i] << 3 * bits : 0;
        d[i] = (a[i] & mask) | (b[i] & mask) << bits | rest;
      });
    }
    for (int k = 0; k < count; ++k)
      w.each([d = w.at(0, k), a = w[1], shift = k * bits](int i) { d[i] = a[i] >> shift; });
  };
}

inline Handler decode_carrying(Opcode& o, Type t, bool sets_carry) {
  const bool takes_carry = o.name.back() == 'c', is_high = o.choose({"lo", "hi"}) == 1;
  const char kind = o.name[0];
  return [=](Warp& w) {
    w.each([&](int i) {
      const u64 a = w[1][i], b = w[2][i], product = is_high ? high_product(t, a, b) : a * b;
      const i128 x = (kind == 'm' ? product : a) & t.mask();
      const i128 y = i128((kind == 'm' ? w[3][i] : b) & t.mask()) + (takes_carry && w.carries[i]);
      const i128 total = kind == 's' ? x - y : x + y;
      w[0][i] = total;
      if (sets_carry) w.carries[i] = total >> t.bits != 0;
    });
  };
}

inline Handler decode_integer(Opcode& o, const Instruction& in) {
  if (o.types.size() != 1) return {};
  const std::string& name = o.name;
  const Type t = o.types[0];
  if (name == "mov") return decode_move(t, in);
  if (name == "selp") return EMULATE(c & 1 ? a : b);
  if (t.is_float()) return {};
  const bool sets_carry = o.take("cc");
  if (sets_carry || name == "addc" || name == "subc" || name == "madc")
    return decode_carrying(o, t, sets_carry);
  if (name == "add") return EMULATE(a + b);
  if (name == "sub") return EMULATE(a - b);
  if (name == "mul" || name == "mad") {
    const u64 addend = name == "mad" ? ~u64{0} : 0;
    if (o.take("lo")) return EMULATE(a * b + (c & addend));
    if (o.take("wide")) return EMULATE(t.extend(a) * t.extend(b) + (c & addend));
    if (o.take("hi")) return EMULATE(high_product(t, a, b) + (c & addend));
  }
  if (name == "div") return EMULATE(t.extend(b) ? value_of(t, a) / value_of(t, b) : kGarbage);
  if (name == "rem") return EMULATE(t.extend(b) ? value_of(t, a) % value_of(t, b) : kGarbage);
  if (name == "neg") return EMULATE(-a);
  if (name == "abs") return EMULATE(a & t.sign() ? -a : a);
  const auto less = [=](u64 a, u64 b) {
    return ((a & t.mask()) ^ t.sign()) < ((b & t.mask()) ^ t.sign());
  };
  if (name == "min") return EMULATE(less(a, b) ? a : b);
  if (name == "max") return EMULATE(less(a, b) ? b : a);
  if (name == "and") return EMULATE(a & b);
  if (name == "or") return EMULATE(a | b);
  if (name == "xor") return EMULATE(a ^ b);
  if (name == "not") return EMULATE(~a);
  if (name == "lop3") return EMULATE(look_up(a, b, c, e));
  if (name == "shl") return EMULATE(u32(b) < 64 ? a << u32(b) : 0);
  if (name == "shr" && t.sign()) return EMULATE(i64(t.extend(a)) >> std::min(u32(b), 63u));
  if (name == "shr") return EMULATE(u32(b) < 64 ? (a & t.mask()) >> u32(b) : 0);
  if (name == "shf") {
    const bool left = o.choose({"l", "r"}) == 0, wraps = o.choose({"wrap", "clamp"}) == 0;
    const auto amount = [=](u32 c) { return wraps ? c % 32 : std::min(c, 32u); };
    return EMULATE((b << 32 | u32(a)) >> (left ? 32 - amount(c) : amount(c)));
  }
  if (name == "prmt") return EMULATE(permute(b << 32 | u32(a), c));
  if (name == "bfe") return EMULATE(extract(t, a, b, c));
  if (name == "bfi") return EMULATE(insert(a, b, c, e));
  if (name == "popc") return EMULATE(__builtin_popcountll(a & t.mask()));
  if (name == "clz") return EMULATE(t.bits - bit_length(a & t.mask()));
  if (name == "brev") return EMULATE(reverse_bits(a, t.bits));
  if (name == "bfind" && !t.sign()) {
    if (!o.take("shiftamt")) return EMULATE(bit_length(a & t.mask()) - 1);
    return EMULATE(a & t.mask() ? t.bits - bit_length(a & t.mask()) : -1);
  }
  return {};
}

}  // namespace emulator
