// Floating-point arithmetic, and conversions between all types of number.
//
// Instructions that are approximate on a card are as exact here as their type allows.
#include <cfenv>

#include "statement.h"

namespace {

Operation with_rounding(int mode, Operation inner) {
  if (mode == FE_TONEAREST || !inner) return inner;
  return [=](Warp& warp, u32 lanes) {
    fesetround(mode);
    inner(warp, lanes);
    fesetround(FE_TONEAREST);
    return true;
  };
}

float flushed(float value) {
  return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value;
}

template <class Float> Float saturated(Float value) {
  return value > 0 ? std::min<Float>(value, 1) : 0;
}

// Returns 2^x to eleven digits, in a form that the compiler vectorises.
inline float power_of_two(float x) {
  constexpr double kRounder = 0x1.8p52;  // Adding this leaves an integer in the low bits.
  double bounded = x < -160.f ? -160.f : x > 130.f ? 130.f : x;
  double shifted = bounded + kRounder;
  double rest = (bounded - (shifted - kRounder)) * M_LN2, series = 1;
#pragma GCC unroll 9
  for (int n = 9; n > 0; n--) series = 1 + series * (rest * (1.0 / n));
  return series * std::bit_cast<double>((std::bit_cast<u64>(shifted) + 1023) << 52);
}

// Rounds to a float whose last bit is set if it is inexact. Rounding that again to 16 bits gives
// the same result as rounding once.
inline float rounded_to_odd(double value) {
  float near = value;
  u32 toward_zero = bits_of(near) - (std::fabs(double(near)) > std::fabs(value));
  return f32(toward_zero | (double(near) != value));
}

// A function of up to three sources, on one double and on a float for each lane.
struct Function {
  double (*on_double)(double, double, double);
  void (*on_lanes)(const float*, const float*, const float*, float*);
};

template <class Generic> Function function_from(Generic) {
  return {[](double a, double b, double c) -> double { return Generic()(a, b, c); },
          [](const float* a, const float* b, const float* c, float* __restrict result) {
            for (int n = 0; n < 32; n++) result[n] = Generic()(a[n], b[n], c[n]);
          }};
}
#define FUNCTION(...) function_from([](auto a, auto b, auto c) { return __VA_ARGS__; })

Function function_of(const Statement& s) {
  if (s.is("add")) return FUNCTION(a + b);
  if (s.is("sub")) return FUNCTION(a - b);
  if (s.is("mul")) return FUNCTION(a * b);
  if (s.is("div")) return FUNCTION(a / b);
  if (s.is("fma") && s.types[0].bits == 16) return FUNCTION(rounded_to_odd(double(a) * b + c));
  if (s.is_any({"fma", "mad"})) return FUNCTION(std::fma(a, b, c));
  if (s.is("rcp")) return FUNCTION(1 / a);
  if (s.is("sqrt")) return FUNCTION(std::sqrt(a));
  if (s.is("rsqrt")) return FUNCTION(1 / std::sqrt(double(a)));
  if (s.is("ex2")) return FUNCTION(power_of_two(a));
  if (s.is("lg2")) return FUNCTION(std::log2(double(a)));
  if (s.is("sin")) return FUNCTION(std::sin(double(a)));
  if (s.is("cos")) return FUNCTION(std::cos(double(a)));
  if (s.is("tanh")) return FUNCTION(std::tanh(double(a)));
  if (s.is("min") && s.has("NaN")) return FUNCTION(a < b || a != a ? a : b);
  if (s.is("max") && s.has("NaN")) return FUNCTION(a > b || a != a ? a : b);
  if (s.is("min")) return FUNCTION(a < b || b != b ? a : b);
  if (s.is("max")) return FUNCTION(a > b || b != b ? a : b);
  return {};
}

// Widens the sources to float32, applies a function, and narrows the result.
Operation through_float32(const Statement& s, Function function) {
  Type type = s.types[0];
  bool flushes = s.has("ftz") && type.kind != Kind::kF16, saturates = s.has("sat");
  int sources = std::min<int>(s.operands.size() - 1, 3);
  return [=, to = s[0], from = std::array{s[1], s[2], s[3]}](Warp& warp, u32 lanes) {
    Lanes halves[2];
    for (int half = 0; half < type.count; half++) {
      alignas(64) float values[3][32], result[32];
      for (int n = 0; n < sources; n++) {
        widen_lanes(warp.in(from[n]), type.kind, 16 * half, values[n]);
        if (flushes)
          for (float& value : values[n]) value = flushed(value);
      }
      function.on_lanes(values[0], values[1], values[2], result);
      if (flushes)
        for (float& value : result) value = flushed(value);
      if (saturates)
        for (float& value : result) value = saturated(value);
      narrow_lanes(result, type.kind, halves[half].data());
    }
    if (type.count == 2)
      for (int lane = 0; lane < 32; lane++) halves[0][lane] |= halves[1][lane] << 16;
    warp.set(to, halves[0].data(), lanes);
    return true;
  };
}

Operation unrounded_arithmetic(const Statement& s) {
  Kind kind = s.types[0].kind;
  // The most common instructions skip the general steps.
  if (kind == Kind::kF32 && !s.has("ftz") && !s.has("sat")) {
    if (s.is("add")) return LANEWISE(bits_of(f32(a) + f32(b)));
    if (s.is("sub")) return LANEWISE(bits_of(f32(a) - f32(b)));
    if (s.is("mul")) return LANEWISE(bits_of(f32(a) * f32(b)));
    if (s.is("fma")) return LANEWISE(bits_of(std::fma(f32(a), f32(b), f32(c))));
  }
  Function function = function_of(s);
  if (!function.on_lanes) return {};
  if (kind != Kind::kF64) return through_float32(s, function);
  return LANEWISE(
      encode(function.on_double(decode(a, kind), decode(b, kind), decode(c, kind)), kind));
}

// Converts any number, one at a time. A long double holds every 64-bit integer.
struct Conversion {
  Type to, from;
  bool makes_whole, clamps_at_zero, saturates, stays_finite;

  [[gnu::noinline]] u64 operator()(u64 word) const {
    long double value;
    if (from.is_float()) value = decode(word, from.kind);
    else if (from.is_signed()) value = i64(from.extend(word));
    else value = from.extend(word);
    if (makes_whole) value = std::nearbyint(double(value));
    if (clamps_at_zero && value < 0) value = 0;
    if (to.is_float()) return encode(saturates ? saturated(value) : value, to.kind, stays_finite);
    if (std::isnan(value)) return 0;
    long double limit = (long double)(1ull << (to.bits - 1)) * (to.is_signed() ? 1 : 2);
    value = std::clamp(value, to.is_signed() ? -limit : 0, limit - 1);
    return to.is_signed() ? u64(i64(value)) : u64(value);
  }
};

// Converts between floating-point types of at most 32 bits, to the nearest. A packed result takes
// its halves from one packed source or from two plain ones, of which the first is the high half.
Operation convert_floats(const Statement& s) {
  Type to = s.types[0], from = s.types[1];
  int low_source = to.count > from.count ? s[2] : s[1];
  int high_shift = from.count == 2 ? from.bits : 0;
  return [=, target = s[0], high_source = s[1]](Warp& warp, u32 lanes) {
    alignas(64) float values[32];
    Lanes low, high;
    widen_lanes(warp.in(low_source), from.kind, 0, values);
    narrow_lanes(values, to.kind, low.data());
    if (to.count == 2) {
      widen_lanes(warp.in(high_source), from.kind, high_shift, values);
      narrow_lanes(values, to.kind, high.data());
      for (int lane = 0; lane < 32; lane++) low[lane] |= high[lane] << to.bits;
    }
    warp.set(target, low.data(), lanes);
    return true;
  };
}

// Returns a vectorised operation for a common conversion, in the current rounding mode.
Operation quick_conversion(const Statement& s, const Conversion& how) {
  Type to = how.to, from = how.from;
  if (how.clamps_at_zero || how.stays_finite) return {};
  if (to.kind == Kind::kF32 && from.kind == Kind::kF32) {
    if (how.saturates && !how.makes_whole) return LANEWISE(bits_of(saturated(f32(a))));
    if (how.makes_whole && !how.saturates) return LANEWISE(bits_of(std::nearbyint(f32(a))));
  }
  if (how.saturates || how.makes_whole) return {};
  if (!to.is_float() && !from.is_float()) return LANEWISE(to.extend(from.extend(a)));
  if (to.kind == Kind::kF32 && !from.is_float() && from.bits <= 32)
    return LANEWISE(bits_of(float(i64(from.extend(a)))));
  bool both_fit = to.is_float() && from.is_float() && to.bits <= 32 && from.bits <= 32;
  return both_fit && s.rounding() == FE_TONEAREST ? convert_floats(s) : Operation();
}

}  // namespace

Operation float_arithmetic(const Statement& s) {
  Type type = s.types[0];
  u64 signs = 1ull << (type.bits - 1) | u64(type.count - 1) << 31;
  if (s.is("neg")) return LANEWISE(a ^ signs);
  if (s.is("abs")) return LANEWISE(a & ~signs);
  if (s.is("copysign")) return LANEWISE((a & signs) | (b & ~signs));
  if (s.has("xorsign") || s.has("relu")) return {};
  if (s.is_any({"min", "max"}) && s.operands.size() > 3) return {};
  return with_rounding(s.rounding(), unrounded_arithmetic(s));
}

Operation convert(const Statement& s) {
  if (s.has("pack") || s.types.size() < 2) return {};
  Type to = s.types[0], from = s.types[1];
  Conversion one{.to = to,
                 .from = from,
                 .makes_whole = s.which({"rni", "rzi", "rmi", "rpi"}) >= 0,
                 .clamps_at_zero = s.has("relu"),
                 .saturates = s.has("sat"),
                 .stays_finite = s.has("satfinite")};
  Operation operation = quick_conversion(s, one);
  if (!operation) {
    if (to.count == 1) operation = LANEWISE(one(a));
    else if (from.count == 1) operation = LANEWISE(one(a) << to.bits | one(b));
    else operation = LANEWISE(one(a >> from.bits) << to.bits | one(a));
  }
  return with_rounding(s.rounding(), operation);
}
