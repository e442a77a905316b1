// Loads, stores, atomics and cp.async.
#pragma once

#include "floats.h"

namespace emulator {

constexpr u64 kSharedWindow = u64{kShared} << kSpaceShift;

// Only shared addresses differ from their generic form.
struct Access {
  bool is_shared;

  explicit Access(Opcode& o) : is_shared(o.take_shared()) {
    o.ignore({"global",
              "local",
              "param",
              "const",
              "nc",
              "volatile",
              "weak",
              "relaxed",
              "acquire",
              "release",
              "acq_rel",
              "cta",
              "cluster",
              "gpu",
              "sys",
              "ca",
              "cg",
              "cs",
              "lu",
              "cv",
              "wb",
              "wt",
              "L2::64B",
              "L2::128B",
              "L2::256B",
              "L1::no_allocate",
              "L1::evict_first",
              "L1::evict_last"});
  }
  u8* operator()(Warp& w, u64 address, u32 bytes, int lane) const {
    return is_shared ? w.shared(address, bytes, bytes) : w.generic(address, bytes, lane);
  }
};

template <class T, bool Loads>
Handler transfer(Access access, Type t) {
  return [=](Warp& w) {
    const int count = w.parts(!Loads);
    const u64 *base = w[Loads], offset = w.at(Loads, 1)[0];
    u64* rows[8];
    for (int k = 0; k < count; ++k) rows[k] = w.at(!Loads, k);
    w.each([&](int i) {
      u8* data = access(w, base[i] + offset, count * sizeof(T), i);
      for (int k = 0; k < count; ++k) {
        T value = rows[k][i];
        if (Loads) {
          std::memcpy(&value, data + k * sizeof(T), sizeof(T));
          rows[k][i] = t.extend(value);
        } else {
          std::memcpy(data + k * sizeof(T), &value, sizeof(T));
        }
      }
    });
  };
}

template <bool Loads>
Handler decode_transfer(Opcode& o) {
  const Access access(o);
  const Type t = o.types.at(0);
  o.ignore({"v2", "v4", "v8"});
  if (t.bits == 8) return transfer<u8, Loads>(access, t);
  if (t.bits == 16) return transfer<u16, Loads>(access, t);
  return t.bits == 32 ? transfer<u32, Loads>(access, t) : transfer<u64, Loads>(access, t);
}

// `a` is the old value.
inline std::function<u64(u64, u64, u64)> decode_update(Opcode& o) {
  const Type t = o.types.at(0);
#define UPDATE(name, expression) \
  if (o.take(name)) return [=](u64 a, u64 b, u64 c) -> u64 { return expression; }
  if (t.is_float()) {
    const auto sum = [=](u64 a, u64 b) { return t.encode(t.decode(a) + t.decode(b)); };
    o.take("noftz");
    UPDATE("add", sum(a, b) | (t.count == 2 ? sum(a >> 16, b >> 16) << 16 : 0));
    return {};
  }
  UPDATE("add", a + b);
  UPDATE("and", a & b);
  UPDATE("or", a | b);
  UPDATE("xor", a ^ b);
  UPDATE("min", value_of(t, a) < value_of(t, b) ? a : b);
  UPDATE("max", value_of(t, a) > value_of(t, b) ? a : b);
  UPDATE("inc", t.extend(a) >= t.extend(b) ? 0 : a + 1);
  UPDATE("dec", t.extend(a) == 0 || t.extend(a) > t.extend(b) ? b : a - 1);
  UPDATE("exch", b);
  UPDATE("cas", t.extend(a) == t.extend(b) ? c : a);
  return {};
}

inline Handler decode_atomic(Opcode& o) {
  const Access access(o);
  const auto update = decode_update(o);
  if (!update) return {};
  const int at = o.name == "atom", bytes = o.types[0].bytes();
  o.ignore({"v2", "v4", "v8"});
  return [=](Warp& w) {
    w.each([&](int i) {
      u8* data = access(w, w.address(at, i), w.parts(at + 1) * bytes, i);
      for (int k = 0; k < w.parts(at + 1); ++k, data += bytes) {
        u64 old = 0;
        std::memcpy(&old, data, bytes);
        const u64 value = update(old, w.at(at + 1, k)[i], w[at + 2][i]);
        std::memcpy(data, &value, bytes);
        if (at) w.at(0, k)[i] = old;
      }
    });
  };
}

inline Handler decode_async_copy(Opcode& o, const Instruction& in) {
  if (o.take("commit_group")) return [](Warp& w) { w.each([&](int i) { w.copies[i].commit(); }); };
  if (const int which = o.choose({"wait_group", "wait_all"}); which >= 0) {
    return [=](Warp& w) {
      w.each([&](int i) {
        if (which) w.copies[i].commit();
        w.copies[i].wait(which ? 0 : w[0][i]);
      });
    };
  }
  const bool bypasses_l1 = o.take("cg"), has_size = in.operands.size() > 3;
  const bool may_skip = o.take("unless");
  if (!Access(o).is_shared) return {};
  return [=](Warp& w) {
    w.each([&](int i) {
      const u32 bytes = w[2][i], given = may_skip   ? (w[3][i] & 1 ? 0 : bytes)
                                         : has_size ? w[3][i]
                                                    : bytes;
      if (given > bytes || (bytes != 16 && (bypasses_l1 || (bytes != 4 && bytes != 8))))
        fail("a size that cp.async does not take");
      if (w.address(1, i) % bytes) fail("misaligned access");
      u8* to = w.shared(w.address(0, i), bytes, bytes);
      std::array<u8, 16> data{};
      if (given) std::memcpy(data.data(), w.cluster->global(w.address(1, i), given), given);
      spoil(to, bytes);
      w.copies[i].copies.push_back([=] { std::memcpy(to, data.data(), bytes); });
    });
  };
}

inline Handler decode_memory(Opcode& o, const Instruction& in) {
  const std::string& name = o.name;
  if (name == "ld" || name == "ldu") return decode_transfer<true>(o);
  if (name == "st") return decode_transfer<false>(o);
  if (name == "atom" || name == "red") return decode_atomic(o);
  if (name == "cp" && o.take("async")) return decode_async_copy(o, in);
  if (name == "cvta") {
    const bool leaves_generic = o.take("to");
    if (!Access(o).is_shared) return EMULATE(a);
    return leaves_generic ? EMULATE(u32(a)) : EMULATE(u32(a) | kSharedWindow);
  }
  if (name == "mapa") {
    o.take_shared();
    return EMULATE(a >> 32 << 32 | in_block(a, b));
  }
  for (const char* idle :
       {"prefetch", "griddepcontrol", "fence", "membar", "nanosleep", "createpolicy"}) {
    if (name == idle) return o.ignore_all(), [](Warp&) {};
  }
  if (name == "trap") return [](Warp&) { fail("trap"); };
  return {};
}

}  // namespace emulator
