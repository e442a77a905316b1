// An opcode's modifiers and types. A decoder takes those that it knows, and none may be left.
#pragma once

#include <cmath>
#include <map>
#include <sstream>

#include "machine.h"

namespace emulator {

inline float from_half(u16 bits) {
  const float scaled = bit_cast<float>(u32(bits & 0x7FFF) << 13) * 0x1p112f;
  const u32 special = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  return bit_cast<float>(bit_cast<u32>(scaled) | special | u32(bits & 0x8000) << 16);
}

inline float from_bfloat(u16 bits) { return bit_cast<float>(u32(bits) << 16); }

inline u32 float_bits(float x) { return x != x ? 0x7FFFFFFF : bit_cast<u32>(x); }

// Rounds to a 16-bit format with this many bits of fraction.
inline u16 narrow(double x, int fraction) {
  if (x != x) return 0x7FFF;
  const int lowest = 2 - (1 << (14 - fraction)), infinity = 0x7FFF >> fraction << fraction;
  const int exponent = std::max(int(bit_cast<u64>(x) >> 52 & 0x7FF) - 1023, lowest);
  const int sign = std::signbit(x) << 15;
  if (std::isinf(x)) return sign | infinity;
  // The rounding mode decides whether an overflow gives infinity.
  if (exponent > 1 - lowest)
    return narrow(std::copysign(std::ldexp(1 - 0x1p-20, 2 - lowest), x), fraction);
  const double scale = bit_cast<double>(u64(1023 + fraction - exponent) << 52);
  return sign | (((exponent - lowest) << fraction) + int(std::fabs(std::rint(x * scale))));
}

struct Type {
  enum Kind { kUnsigned, kSigned, kHalf, kBFloat, kFloat, kDouble } kind;
  int bits, count = 1;  // Bits are those of one element.

  bool is_float() const { return kind >= kHalf; }
  int bytes() const { return bits * count / 8; }
  u64 mask() const { return ~u64{0} >> (64 - bits); }
  u64 sign() const { return u64(kind == kSigned) << (bits - 1); }
  u64 extend(u64 x) const { return ((x & mask()) ^ sign()) - sign(); }

  double decode(u64 x) const {
    if (kind == kFloat) return bit_cast<float>(u32(x));
    if (kind == kDouble) return bit_cast<double>(x);
    if (is_float()) return kind == kHalf ? from_half(x) : from_bfloat(x);
    return kind == kSigned ? double(i64(extend(x))) : double(extend(x));
  }
  u64 encode(double x) const {
    if (kind == kFloat) return float_bits(x);
    return kind == kDouble ? bit_cast<u64>(x) : narrow(x, kind == kHalf ? 10 : 7);
  }
  double flush(double x) const {
    const double least = kind == kHalf ? 0x1p-14 : kind == kDouble ? 0x1p-1022 : 0x1p-126;
    return std::fabs(x) < least ? std::copysign(0, x) : x;
  }
};

class Opcode {
 public:
  std::string name;
  std::vector<Type> types;

  explicit Opcode(const std::string& text) {
    static const std::map<std::string, Type> kNamed = {
        {"pred", {Type::kUnsigned, 1}},     {"f16", {Type::kHalf, 16}},
        {"f16x2", {Type::kHalf, 16, 2}},    {"bf16", {Type::kBFloat, 16}},
        {"bf16x2", {Type::kBFloat, 16, 2}}, {"f32", {Type::kFloat, 32}},
        {"f64", {Type::kDouble, 64}}};
    std::istringstream parts(text);
    std::getline(parts, name, '.');
    for (std::string part; std::getline(parts, part, '.');) {
      const std::string bits = part.substr(1);
      if (kNamed.count(part)) {
        types.push_back(kNamed.at(part));
      } else if (std::strchr("bsu", part[0]) &&
                 (bits == "8" || bits == "16" || bits == "32" || bits == "64")) {
        types.push_back({part[0] == 's' ? Type::kSigned : Type::kUnsigned, std::stoi(bits)});
      } else {
        modifiers_.push_back(part);
      }
    }
  }

  bool take(const std::string& modifier) {
    const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
    return found != modifiers_.end() && (modifiers_.erase(found), true);
  }
  // The position of the first of these that it has, or -1.
  int choose(std::initializer_list<const char*> choices) {
    for (const auto& choice : choices)
      if (take(choice)) return &choice - choices.begin();
    return -1;
  }
  void ignore(std::initializer_list<const char*> modifiers) {
    for (const char* modifier : modifiers) take(modifier);
  }
  void ignore_all() { modifiers_.clear(); }
  bool take_shared() { return choose({"shared", "shared::cta", "shared::cluster"}) >= 0; }
  bool is_understood() const { return modifiers_.empty(); }

 private:
  std::vector<std::string> modifiers_;
};

}  // namespace emulator
