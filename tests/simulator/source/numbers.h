// PTX's types of number, and conversions between their bits and the host's numbers.
#pragma once
#include "common.h"

// The kinds from kF32 on are floating-point.
enum class Kind {
  kNone,
  kBits,
  kUnsigned,
  kSigned,
  kPredicate,
  kF32,
  kF64,
  kF16,
  kBF16,
  kTF32,
  kE4M3,
  kE5M2
};

struct Type {
  Kind kind = Kind::kNone;
  int bits = 0;
  int count = 1;  // A packed type such as f16x2 holds two numbers.

  bool is_float() const { return kind >= Kind::kF32; }
  bool is_signed() const { return kind == Kind::kSigned; }
  u32 bytes() const { return bits * count / 8; }

  // Widens an integer to 64 bits. A register may hold anything above the bits of its type.
  u64 extend(u64 word) const {
    u64 top = 1ull << (bits - 1), sign = is_signed() ? top : 0;
    return ((word & (2 * top - 1)) ^ sign) - sign;
  }
  // Returns a key that orders integers of this type, whether they are signed or not.
  i64 rank(u64 word) const { return word << (64 - bits) ^ u64(!is_signed()) << 63; }
};

inline float f32(u64 word) { return std::bit_cast<float>(u32(word)); }
inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }

// Returns the floating-point number in the low bits of a word.
double decode(u64 word, Kind kind);

// Returns the bits of a number, rounded in the current rounding mode. If it saturates, a number
// that is too large becomes the largest finite one.
u64 encode(double value, Kind kind, bool saturates = false);

// Returns the integer or floating-point number in the low bits of a word.
inline double number_in(u64 word, Type type) {
  return type.is_float() ? decode(word, type.kind) : i64(type.extend(word));
}

// The next two convert a number for each of a warp's 32 lanes, with vector instructions.

// Decodes the numbers that start at bit `shift` of each word. The kind must not be kF64.
void widen_lanes(const u64* words, Kind kind, int shift, float* values);

// Encodes numbers, and rounds them to the nearest.
void narrow_lanes(const float* values, Kind kind, u64* words);

// Decodes `count` numbers that lie side by side in memory.
void widen_array(const void* start, Type type, size_t count, float* values);
