// Operations on eight floats at once, which need no more than AVX2 and F16C.
#pragma once
#include <immintrin.h>

#include "numbers.h"

using Eight = __m256;

// Decodes eight float16 or bfloat16 numbers.
inline Eight widen_eight(const void* start, Kind kind) {
  __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(start));
  if (kind == Kind::kF16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

// Transposes an 8 x 8 tile. Each stride is the distance between rows, in floats.
inline void transpose_tile(const float* from, size_t from_stride, float* to, size_t to_stride) {
  for (int half = 0; half < 8; half += 4) {
    Eight rows[4];  // Each has four columns of row n, and the same four of row n + 4.
    for (int n = 0; n < 4; n++)
      rows[n] =
          _mm256_loadu2_m128(from + (n + 4) * from_stride + half, from + n * from_stride + half);
    Eight low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    Eight high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    constexpr int kFirstPairs = _MM_SHUFFLE(1, 0, 1, 0), kSecondPairs = _MM_SHUFFLE(3, 2, 3, 2);
    _mm256_storeu_ps(to + half * to_stride, _mm256_shuffle_ps(low[0], low[1], kFirstPairs));
    _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(low[0], low[1], kSecondPairs));
    _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(high[0], high[1], kFirstPairs));
    _mm256_storeu_ps(to + (half + 3) * to_stride,
                     _mm256_shuffle_ps(high[0], high[1], kSecondPairs));
  }
}
