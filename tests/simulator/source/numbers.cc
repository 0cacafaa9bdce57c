// Conversions between the bits of PTX's numbers and the host's numbers.
#include "numbers.h"

#include "vectors.h"

namespace {

constexpr u32 kTF32Dropped = 0x1fff;       // TF32 ignores these bits of a float32.
constexpr u32 kCanonicalNaN = 0x7fffffff;  // A card's conversions give this, cut to size.

// Encodes a format of at most 16 bits.
u64 encode_small(double value, int exponent_bits, int fraction_bits, bool has_infinity,
                 bool saturates) {
  int size_bits = exponent_bits + fraction_bits;
  u64 nan = (1 << size_bits) - 1;
  u64 largest = (has_infinity ? nan >> fraction_bits << fraction_bits : nan) - 1;
  u64 sign = u64(std::signbit(value)) << size_bits;
  if (std::isnan(value)) return nan;
  if (value == 0) return sign;
  u64 size = largest + 1;
  if (std::isfinite(value)) {
    int bias = (1 << (exponent_bits - 1)) - 1;
    int power = std::max(std::ilogb(value), 1 - bias);
    u64 steps = std::fabs(std::nearbyint(std::ldexp(value, fraction_bits - power)));
    size = (u64(power + bias - 1) << fraction_bits) + steps;
  }
  return sign | std::min(size, saturates ? largest : largest + 1);
}

}  // namespace

double decode(u64 word, Kind kind) {
  switch (kind) {
    case Kind::kF32:
      return f32(word);
    case Kind::kF64:
      return std::bit_cast<double>(word);
    case Kind::kF16:
      return _cvtsh_ss(u16(word));
    case Kind::kBF16:
      return f32(word << 16);
    case Kind::kTF32:
      return f32(word & ~kTF32Dropped);
    case Kind::kE5M2:
      return _cvtsh_ss(u16(word << 8));
    case Kind::kE4M3:
      // Its bits are moved into a float16, whose exponent has a bias that is larger by 8.
      if ((word & 127) == 127) return NAN;
      return 256 * _cvtsh_ss((word & 128) << 8 | (word & 127) << 7);
    default:
      fault("an integer was read as a floating-point number");
  }
}

u64 encode(double value, Kind kind, bool saturates) {
  switch (kind) {
    case Kind::kF32:
      return bits_of(float(value));
    case Kind::kF64:
      return std::bit_cast<u64>(value);
    case Kind::kTF32:
      return (bits_of(float(value)) + (kTF32Dropped + 1) / 2) & ~kTF32Dropped;
    case Kind::kF16:
      return encode_small(value, 5, 10, true, saturates);
    case Kind::kBF16:
      return encode_small(value, 8, 7, true, saturates);
    case Kind::kE5M2:
      return encode_small(value, 5, 2, true, saturates);
    case Kind::kE4M3:
      return encode_small(value, 4, 3, false, saturates);
    default:
      fault("a floating-point number was written as an integer");
  }
}

void widen_lanes(const u64* __restrict words, Kind kind, int shift, float* __restrict values) {
  if (kind == Kind::kF32) {
    for (int n = 0; n < 32; n++) values[n] = f32(words[n]);
  } else if (kind == Kind::kBF16) {
    for (int n = 0; n < 32; n++) values[n] = f32(u32(words[n]) >> shift << 16);
  } else if (kind == Kind::kF16) {
    alignas(64) u16 halves[32];
    for (int n = 0; n < 32; n++) halves[n] = u32(words[n]) >> shift;
#ifdef __AVX512F__
    // The caller reads whole vectors, which is slow if each was written in two parts.
    for (int n = 0; n < 32; n += 16)
      _mm512_storeu_ps(values + n, _mm512_cvtph_ps(_mm256_load_si256((__m256i*)(halves + n))));
#else
    for (int n = 0; n < 32; n += 8) _mm256_storeu_ps(values + n, widen_eight(halves + n, kind));
#endif
  } else {
    for (int n = 0; n < 32; n++) values[n] = decode(words[n] >> shift, kind);
  }
}

void narrow_lanes(const float* __restrict values, Kind kind, u64* __restrict words) {
  if (kind == Kind::kF32) {
    for (int n = 0; n < 32; n++) words[n] = bits_of(values[n]);
  } else if (kind == Kind::kBF16) {
    for (int n = 0; n < 32; n++) {
      u32 word = bits_of(values[n]);
      u32 to_even = word + 0x7fff + (word >> 16 & 1);
      words[n] = (std::isnan(values[n]) ? kCanonicalNaN : to_even) >> 16;
    }
  } else if (kind == Kind::kF16) {
    alignas(64) float canonical[32];
    for (int n = 0; n < 32; n++)
      canonical[n] = std::isnan(values[n]) ? f32(kCanonicalNaN) : values[n];
    for (int n = 0; n < 32; n += 8) {
      __m128i halves = _mm256_cvtps_ph(_mm256_load_ps(canonical + n), _MM_FROUND_TO_NEAREST_INT);
#ifdef __AVX512F__
      _mm512_storeu_si512(words + n, _mm512_cvtepu16_epi64(halves));
#else
      _mm256_storeu_si256((__m256i*)(words + n), _mm256_cvtepu16_epi64(halves));
      _mm256_storeu_si256((__m256i*)(words + n + 4),
                          _mm256_cvtepu16_epi64(_mm_srli_si128(halves, 8)));
#endif
    }
  } else {
    for (int n = 0; n < 32; n++) words[n] = encode(values[n], kind);
  }
}

void widen_array(const void* start, Type type, size_t count, float* values) {
  const u8* bytes = static_cast<const u8*>(start);
  if (type.kind == Kind::kF32) {
    memcpy(values, bytes, count * sizeof(float));
    return;
  }
  size_t n = 0;
  if (type.kind == Kind::kF16 || type.kind == Kind::kBF16)
    for (; n + 8 <= count; n += 8)
      _mm256_storeu_ps(values + n, widen_eight(bytes + 2 * n, type.kind));
  for (; n < count; n++) {
    const u8* at = bytes + n * type.bytes();
    values[n] = number_in(type.bits == 32 ? *(u32*)at : type.bits == 16 ? *(u16*)at : *at, type);
  }
}
