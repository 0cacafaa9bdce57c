// The forms that sm_100 adds to older instructions. Its own tensor cores are not among them.
#include <cfenv>

#include "statement.h"

namespace {

float flushed(float value, bool flushes) {
  return flushes && std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value;
}

// Returns the minimum or maximum of two floats, as a statement's modifiers define it.
auto extreme_of(const Statement& s) {
  return [least = s.has("min") || s.is("min"), keeps_nan = s.has("NaN"), absolute = s.has("abs"),
          flushes = s.has("ftz")](float a, float b) {
    if (absolute) a = std::fabs(a), b = std::fabs(b);
    bool first = (least ? a < b : a > b) || (keeps_nan ? a != a : b != b);
    return flushed(first ? a : b, flushes);
  };
}

Operation extreme_of_three(const Statement& s) {
  auto extreme = extreme_of(s);
  return LANEWISE(bits_of(extreme(extreme(f32(a), f32(b)), f32(c))));
}

// Every lane that runs it is taken to be a member.
Operation extreme_of_lanes(const Statement& s) {
  return [extreme = extreme_of(s), target = s[0], source = s[1]](Warp& warp, u32 lanes) {
    float found = f32(warp.in(source)[std::countr_zero(lanes)]);
    for (int lane : LanesIn{lanes}) found = extreme(found, f32(warp.in(source)[lane]));
    for (int lane : LanesIn{lanes}) warp.out(target)[lane] = bits_of(found);
    return true;
  };
}

// Returns the arithmetic of `add`, `sub`, `mul` or `fma` on three floats.
auto arithmetic_of(const Statement& s) {
  return [adds = s.is("add"), subtracts = s.is("sub"), multiplies = s.is("mul"),
          flushes = s.has("ftz")](float a, float b, float c) -> u64 {
    a = flushed(a, flushes), b = flushed(b, flushes), c = flushed(c, flushes);
    float result = adds ? a + b : subtracts ? a - b : multiplies ? a * b : std::fma(a, b, c);
    return bits_of(flushed(result, flushes));
  };
}

// Works on two float32 in each register.
Operation on_pairs(const Statement& s) {
  auto one = arithmetic_of(s);
  return LANEWISE(one(f32(a), f32(b), f32(c)) | one(f32(a >> 32), f32(b >> 32), f32(c >> 32)) << 32);
}

// The last source and the result are float32, and the other sources have 16 bits.
Operation with_narrow_sources(const Statement& s) {
  auto one = arithmetic_of(s);
  Kind kind = s.types[1].kind;
  if (s.is("fma")) return LANEWISE(one(decode(a, kind), decode(b, kind), f32(c)));
  return LANEWISE(one(decode(a, kind), f32(b), 0));
}

// Moves eight words as twice four.
Operation wide_load_or_store(const Statement& s) {
  int values = s.is("st") ? 1 : 0;
  Statement first = s, second = s;
  first.operands[values].registers.resize(4);
  std::vector<int>& rest = second.operands[values].registers;
  rest.erase(rest.begin(), rest.begin() + 4);
  second.operands[1 - values].offset += 16;
  return [place = s.operands[1 - values], first = load_or_store(first),
          second = load_or_store(second)](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes})
      if (place.address(warp, lane) % 32) fault("an access of 32 bytes is misaligned");
    return first(warp, lanes) && second(warp, lanes);
  };
}

}  // namespace

std::optional<Operation> blackwell_form(const Statement& s) {
  if (s.is_any({"ld", "st"}) && s.has("v8")) return wide_load_or_store(s);
  if (s.types.empty() || s.types[0].kind != Kind::kF32) return {};
  if (s.is("redux")) return extreme_of_lanes(s);
  if (s.is_any({"min", "max"}) && s.operands.size() == 4) return extreme_of_three(s);
  bool is_pair = s.types[0].count == 2, is_mixed = s.types.size() == 2;
  if (!s.is_any({"add", "sub", "mul", "fma"}) || !(is_pair || is_mixed)) return {};
  if (s.rounding() != FE_TONEAREST || s.has("sat")) return Operation();
  return is_pair ? on_pairs(s) : with_narrow_sources(s);
}
