// Floating-point arithmetic, conversions and comparisons. Approximate functions are exact here.
#pragma once

#include <cfenv>

#include "integers.h"

namespace emulator {

inline float as_float(u64 x) { return bit_cast<float>(u32(x)); }

inline double smaller(double a, double b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

// What an instruction's modifiers do to its result.
struct Finish {
  bool flushes, saturates, relu;
  int rounding;

  explicit Finish(Opcode& o)
      : flushes(o.take("ftz")),
        saturates(o.take("sat")),
        relu(o.take("relu")),
        rounding(o.choose({"rn", "rz", "rm", "rp"})) {}

  bool is_plain() const { return !flushes && !saturates && !relu && rounding <= 0; }
  double read(Type t, u64 x) const { return flushes ? t.flush(t.decode(x)) : t.decode(x); }
  u64 write(Type t, double x) const {
    if (saturates) x = x > 0 ? std::min(x, 1.0) : 0;
    if (relu && x <= 0) x = 0;
    return t.encode(flushes ? t.flush(x) : x);
  }
  Handler rounded(Handler run) const {
    if (rounding <= 0) return run;
    const int mode = rounding == 1 ? FE_TOWARDZERO : rounding == 2 ? FE_DOWNWARD : FE_UPWARD;
    return [=](Warp& w) {
      std::fesetround(mode);
      run(w);
      std::fesetround(FE_TONEAREST);
    };
  }
};

inline Handler decode_float(Opcode& o, const Instruction& in) {
  struct Formula {
    size_t arguments;
    double (*apply)(double, double, double);
  };
#define FORMULA(name, arguments, expression)                                       \
  {                                                                                \
    name, {                                                                        \
      arguments, [](double a, double b, double c) -> double { return expression; } \
    }                                                                              \
  }
  static const std::map<std::string, Formula> kFormulas = {
      FORMULA("add", 2, a + b),
      FORMULA("sub", 2, a - b),
      FORMULA("mul", 2, (a * b)),
      FORMULA("fma", 3, std::fma(a, b, c)),
      FORMULA("mad", 3, std::fma(a, b, c)),
      FORMULA("div", 2, a / b),
      FORMULA("div.approx", 2, std::fabs(b) > 0x1p126 ? a * std::copysign(0, b) : a / b),
      FORMULA("neg", 1, -a),
      FORMULA("abs", 1, std::fabs(a)),
      FORMULA("copysign", 2, std::copysign(b, a)),
      FORMULA("min", 2, smaller(a, b)),
      FORMULA("max", 2, -smaller(-a, -b)),
      FORMULA("min.NaN", 2, a != a || b != b ? NAN : smaller(a, b)),
      FORMULA("min.NaN.xorsign.abs", 2,
              a != a || b != b ? NAN
                               : std::copysign(smaller(std::fabs(a), std::fabs(b)),
                                               std::signbit(a) != std::signbit(b) ? -1.0 : 1.0)),
      FORMULA("max.NaN", 2, a != a || b != b ? NAN : -smaller(-a, -b)),
      FORMULA("rcp", 1, 1 / a),
      FORMULA("sqrt", 1, std::sqrt(a)),
      FORMULA("rsqrt", 1, 1 / std::sqrt(a)),
      FORMULA("ex2", 1, std::exp2(a)),
      FORMULA("lg2", 1, std::log2(a)),
      FORMULA("sin", 1, std::sin(a)),
      FORMULA("cos", 1, std::cos(a)),
      FORMULA("tanh", 1, std::tanh(a))};
  if (o.types.size() != 1 || !o.types[0].is_float() || !kFormulas.count(o.name)) return {};
  std::string name = o.name;
  if (o.take("NaN")) name += ".NaN";
  if (name == "min.NaN" && o.take("xorsign") && o.take("abs")) name += ".xorsign.abs";
  if (o.choose({"approx", "full"}) == 0 && name == "div") name += ".approx";
  const Type t = o.types[0];
  const Finish finish(o);
  const auto [arguments, formula] = kFormulas.at(name);
  if (in.operands.size() != arguments + 1) return {};
  if (t.kind == Type::kFloat && finish.is_plain()) {
    if (name == "add") return EMULATE(float_bits(as_float(a) + as_float(b)));
    if (name == "sub") return EMULATE(float_bits(as_float(a) - as_float(b)));
    if (name == "mul") return EMULATE(float_bits(as_float(a) * as_float(b)));
    if (name == "fma") return EMULATE(float_bits(std::fma(as_float(a), as_float(b), as_float(c))));
  }
  const auto one = [=, apply = formula](u64 a, u64 b, u64 c) {
    return finish.write(t, apply(finish.read(t, a), finish.read(t, b), finish.read(t, c)));
  };
  if (t.count == 1) return finish.rounded(EMULATE(one(a, b, c)));
  return finish.rounded(EMULATE(one(a, b, c) | one(a >> 16, b >> 16, c >> 16) << 16));
}

inline Handler decode_conversion(Opcode& o, const Instruction&) {
  if (o.name == "cvt" && o.take("tf32") && o.take("rna"))
    return EMULATE(std::isnan(as_float(a)) ? 0x7FFFE000 : (a + 0x1000) & 0xFFFFE000);
  if (o.name != "cvt" || o.types.size() != 2) return {};
  const Type to = o.types[0], from = o.types[1];
  const int whole = o.choose({"rni", "rzi", "rmi", "rpi"});
  const Finish finish(o);
  const i128 least = -i128(to.sign()), most = to.mask() - to.sign();
  if (!to.is_float() && !from.is_float()) {
    if (finish.saturates) return EMULATE(std::clamp(value_of(from, a), least, most));
    return EMULATE(to.extend(from.extend(a)));
  }
  const auto read = [=](u64 a) {
    const double x = finish.read(from, a);
    if (whole < 0) return x;
    return whole == 0   ? std::rint(x)
           : whole == 1 ? std::trunc(x)
           : whole == 2 ? std::floor(x)
                        : std::ceil(x);
  };
  if (!to.is_float()) {
    const auto clamped = [=](double x) -> u64 {
      if (x != x) return to.bits == 64 || from.bits == 64 ? u64{1} << (to.bits - 1) : 0;
      return std::clamp(i128(std::clamp(x, -0x1p65, 0x1p65)), least, most);
    };
    return EMULATE(clamped(read(a)));
  }
  if (to.count == 1) return finish.rounded(EMULATE(finish.write(to, read(a))));
  return finish.rounded(EMULATE(finish.write(to, read(a)) << 16 | finish.write(to, read(b))));
}

inline Handler decode_comparison(Opcode& o, const Instruction& in) {
  if (o.name == "testp") {
    const Type t = o.types.at(0);
    if (o.take("finite")) return EMULATE(std::isfinite(t.decode(a)));
    if (o.take("infinite")) return EMULATE(std::isinf(t.decode(a)));
    if (o.take("notanumber")) return EMULATE(std::isnan(t.decode(a)));
  }
  if (o.name != "setp" && o.name != "set") return {};
  // A bit each for less, equal, greater and unordered.
  int accepted = 1 + o.choose({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                               "leu", "gtu", "neu", "geu"});
  if (!accepted) accepted = std::array{0, 1, 3, 4, 6}[1 + o.choose({"lo", "ls", "hi", "hs"})];
  const Type t = o.types.back(), to = o.types[0];
  const Finish finish(o);
  const auto holds = [=](u64 a, u64 b) -> u64 {
    const double x = finish.read(t, a), y = finish.read(t, b);
    return accepted >> (x < y ? 0 : x == y ? 1 : x > y ? 2 : 3) & 1;
  };
  const auto holds_for_integers = [=](u64 a, u64 b) -> u64 {
    const u64 x = (a & t.mask()) ^ t.sign(), y = (b & t.mask()) ^ t.sign();
    return u64(accepted) >> (u64(x >= y) + u64(x > y)) & 1;
  };
  if (o.name == "set") {
    const u64 yes = to.is_float() ? to.encode(1) : t.count == 2 ? 0xFFFF : to.mask();
    if (t.count == 2) return EMULATE(yes * (holds(a, b) | holds(a >> 16, b >> 16) << 16));
    return EMULATE(yes * (t.is_float() ? holds(a, b) : holds_for_integers(a, b)));
  }
  if (t.count == 2) {
    return [=](Warp& w) {
      for (int k = 0; k < 2; ++k)
        w.each([&](int i) { w.at(0, k)[i] = holds(w[1][i] >> 16 * k, w[2][i] >> 16 * k); });
    };
  }
  if (in.operands[0].size() > 1) return {};
  return t.is_float() ? EMULATE(holds(a, b)) : EMULATE(holds_for_integers(a, b));
}

}  // namespace emulator
