// Multiplies a few rows of x by a quantised matrix, decoding each vector of codes in registers.
//
// Such a product is bound by the decoding, so the codes become 16-bit integers where they can. The
// inputs are then rounded to 16 bits too, with a step for every 4 or 8 of them. Each row of x is
// laid out beforehand in the order in which the codes come out of their vector.
#pragma once

#include "matmul.h"

struct QuantisedMatrix {
  const Array &codes, &scales;
  const uint8_t* zeros;  // Null for a code that has none.
  const float* table;    // The values of any other code.

  // Calls `use` with the scales, as a pointer of their own type.
  template <class Use> void with_scales(const Use& use) const {
    if (scales.dtype == F32) use(scales.as<float>());
    else if (scales.dtype == F16) use(scales.as<Float16>());
    else if (scales.dtype == U8) use(scales.as<Float8E4M3>());
    else use(scales.as<Bfloat16>());
  }
};

// The inputs that one vector of codes multiplies.
struct DotInputs {
  Floats parts[4];  // Each is 16-bit integers, or else floats.
  Floats steps;     // What a unit of each lane's sum stands for.
  Floats totals;    // The sum of each lane's inputs, which a zero multiplies.
};

typedef uint16_t Fields __attribute__((vector_size(4 * kLanes)));

// Each kind of code cuts a vector into parts. input(part, i) is the column of a part's ith value.
template <int Width> struct IntegerDot {
  static constexpr int kParts = 16 / Width;
  static constexpr bool kHasZeros = true, kIsFloat = false;
  static int input(int part, int i) { return kParts * i + part; }

  explicit IntegerDot(const float*) {}
  __attribute__((always_inline)) void cut(const uint8_t* codes, Floats* parts) const {
    UNROLL for (int part = 0; part < kParts; ++part)
      parts[part] = (Floats)(load<Fields>(codes) >> Width * part & uint16_t((1 << Width) - 1));
  }
};

// The values of a table are rounded to 16 bits, and looked up a byte at a time.
struct TableDot {
  static constexpr int kParts = 4;
  static constexpr bool kHasZeros = false, kIsFloat = false;
  static int input(int part, int i) { return 2 * (i / 8 * 16 + part % 2 * 8 + i % 8) + part / 2; }

  // Alternates the bytes of two vectors, from the low or the high half of each run of 16.
  template <int High> struct Join {
    static constexpr int at(int i) {
      return i % 2 * 4 * kLanes + i / 16 * 16 + High * 8 + i % 16 / 2;
    }
  };

  // Sums of eight products stay within 32 bits, and MXFP4's values stay exact.
  static float unit(const float* table) { return max(table[7], table[15]) / 8184; }

  explicit TableDot(const float* table) {
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int value = __builtin_lrintf(table[i % 16] / unit(table));
      low[i] = value, high[i] = value >> 8;
    }
  }

  __attribute__((always_inline)) void cut(const uint8_t* codes, Floats* parts) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Octets index = (Octets)(load<Bits>(codes) >> 4 * half & 0x0f0f0f0f);
      const Octets a = look_up_bytes(low, index), b = look_up_bytes(high, index);
      parts[2 * half] = (Floats)shuffle<Join<0>>(a, b, CountTo<4 * kLanes>::List{});
      parts[2 * half + 1] = (Floats)shuffle<Join<1>>(a, b, CountTo<4 * kLanes>::List{});
    }
  }

  Octets low, high;
};

// NVFP4's values fit the upper byte of 16 bits. So each lane keeps the codes of its own word, as
// groups of two words need.
struct E2M1Dot {
  static constexpr int kParts = 4;
  static constexpr bool kHasZeros = false, kIsFloat = false;
  static constexpr float kUnit = 1.f / 512;

  explicit E2M1Dot(const float* table) {
    for (int i = 0; i < 4 * kLanes; ++i) doubled[i] = int(2 * table[i % 16]);
  }

  __attribute__((always_inline)) void cut(const uint8_t* codes, Floats* parts) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Octets index = (Octets)(load<Bits>(codes) >> 4 * half & 0x0f0f0f0f);
      const Fields values = (Fields)look_up_bytes(doubled, index);
      parts[half] = (Floats)(values << 8), parts[2 + half] = (Floats)(values & 0xff00);
    }
  }

  Octets doubled;
};

// These codes span too many powers of two for integers. They come out 256 times too small.
struct E4M3Dot {
  static constexpr int kParts = 4;
  static constexpr bool kHasZeros = false, kIsFloat = true;

  explicit E4M3Dot(const float*) {}
  __attribute__((always_inline)) void cut(const uint8_t* codes, Floats* parts) const {
    UNROLL for (int part = 0; part < kParts; ++part)
      parts[part] = from_float16(signed_bytes(codes + part * kLanes, kLanes) << 7 & 0xbf80);
  }
};

// Lays out a row of x, for a code of which a vector holds `span`. `unit` is what its 1 stands for.
static void lay_out(const float* x, int64_t inputs, int span, int (*input)(int, int), float unit,
                    DotInputs* to) {
  for (int64_t start = 0; start < inputs; start += span, ++to) {
    float own[8 * kLanes] = {};
    memcpy(own, x + start, 4 * min<int64_t>(span, inputs - start));
    if (!input) {
      for (int part = 0; part < 4; ++part)
        to->parts[part] = load<Floats>(own + part * kLanes) * unit;
      continue;
    }
    const int count = span / kLanes;
    Floats values[8];
    Ints sizes{};  // As integers, NaN is the largest.
    for (int n = 0; n < count; ++n) {
      for (int lane = 0; lane < kLanes; ++lane)
        values[n][lane] = own[input(n / 2, 2 * lane + n % 2)];
      sizes = max(sizes, (Ints)values[n] & 0x7fffffff);
    }
    const Floats step = (Floats)sizes / 32767, scale = step > 0 ? 1 / step : Floats{};
    Floats total{};
    for (int n = 0; n < count; n += 2) {
      // Adding this leaves the nearest integer in the lowest bits.
      const Floats even = values[n] * scale + 0x1.8p23f, odd = values[n + 1] * scale + 0x1.8p23f;
      to->parts[n / 2] = (Floats)(((Bits)even & 0xffff) | (Bits)odd << 16);
      total += (even - 0x1.8p23f) + (odd - 0x1.8p23f);
    }
    to->steps = step * unit, to->totals = total;
  }
}

// Says which group each lane of a vector of codes lies in.
struct LaneGroups {
  int64_t first;
  Bits others;  // Counted from the first.
};

struct DotProduct {
  // A row has at most so many groups. Rows with few are widened together, up to the second number.
  static constexpr int64_t kMostGroups = 2048, kGroupsAtOnce = 1024;
  const QuantisedMatrix& matrix;
  const LaneGroups* groups;
  int64_t vectors;  // In a row. The last may run on into the next row, where the inputs are zero.
  // The rows from `tail_row` on are read from a copy, which is safe to run beyond.
  int64_t tail_row;
  const uint8_t* tail;

  const uint8_t* codes(int64_t row) const {
    const int64_t width = matrix.codes.dims[1];
    return row < tail_row ? matrix.codes.as<uint8_t>() + row * width
                          : tail + (row - tail_row) * width;
  }

  // Widens the scales and zeros of some rows of the matrix.
  __attribute__((noinline)) void widen_rows(int64_t row, int64_t rows, float* scales,
                                            float* zeros) const {
    const int64_t first = row * matrix.scales.dims[1], count = rows * matrix.scales.dims[1];
    const auto widened = [&](const auto* array, float* to) {
      for (int64_t at = 0; at < count; at += kLanes) {
        prefetch(reinterpret_cast<uintptr_t>(array + first + count + at));
        store(to + at, widen(array + first + at, count - at));
      }
    };
    matrix.with_scales([&](const auto* array) { widened(array, scales); });
    if (matrix.zeros) widened(matrix.zeros, zeros);
  }
};

// Returns each lane's sum of products with a vector of codes, before its zero and its step.
template <class Dot> INLINE Floats lane_sums(const Floats* parts, const DotInputs& inputs) {
  if constexpr (Dot::kIsFloat) {
    return multiply_add(parts[0] * inputs.parts[0], parts[1], inputs.parts[1]) +
           multiply_add(parts[2] * inputs.parts[2], parts[3], inputs.parts[3]);
  } else {
    Ints sums{};
    UNROLL for (int n = 0; n < Dot::kParts; n += 2)
      sums += add_integer_pairs(integer_pairs(parts[n], inputs.parts[n]), parts[n + 1],
                                inputs.parts[n + 1]);
    return __builtin_convertvector(sums, Floats);
  }
}

// Computes rows [begin, end) of the matrix for `Rows` rows of x, into y[i][row]. A core reads two
// distant streams faster than one, so it takes a row from each half. With `Uniform`, each vector
// of codes lies in one group.
template <class Dot, int Rows, bool Uniform>
NOINLINE void multiply_codes(const DotProduct& p, const DotInputs* const* x, float* const* y,
                           int64_t begin, int64_t end) {
  const Dot dot(p.matrix.table);
  const int64_t half = ceil_div(end - begin, 2), groups = p.matrix.scales.dims[1];
  const int64_t at_once = max<int64_t>(DotProduct::kGroupsAtOnce / groups, 1);
  const int64_t starts[2] = {begin, end - half};
  float scales[2][DotProduct::kMostGroups + kLanes], zeros[2][DotProduct::kMostGroups + kLanes];
  for (int64_t row = 0, own = at_once; row < half; ++row, ++own) {
    for (int j = 0; own == at_once && j < 2; ++j)
      p.widen_rows(starts[j] + row, min(at_once, half - row), scales[j], zeros[j]);
    own = own == at_once ? 0 : own;
    const uint8_t* codes[2] = {p.codes(starts[0] + row), p.codes(starts[1] + row)};
    const DotInputs* inputs[Rows];
    UNROLL for (int i = 0; i < Rows; ++i)
      inputs[i] = x[i];
    Floats totals[Rows][2] = {};
    for (const LaneGroups *lanes = p.groups, *stop = lanes + p.vectors; lanes < stop; ++lanes) {
      const int64_t group = own * groups + lanes->first;
      const auto of_lanes = [&](const float* values) __attribute__((always_inline)) {
        return Uniform ? splat(values[group]) : permuted(values + group, lanes->others);
      };
      UNROLL for (int j = 0; j < 2; ++j) {
        prefetch(reinterpret_cast<uintptr_t>(codes[j]) + 2 * kReadAhead);
        Floats parts[Dot::kParts];
        dot.cut(codes[j], parts);
        codes[j] += sizeof(Bits);
        const Floats scale = of_lanes(scales[j]);
        UNROLL for (int i = 0; i < Rows; ++i) {
          Floats sums = lane_sums<Dot>(parts, *inputs[i]);
          if (Dot::kHasZeros) sums -= of_lanes(zeros[j]) * inputs[i]->totals;
          totals[i][j] += sums * (Dot::kIsFloat ? scale : scale * inputs[i]->steps);
        }
      }
      UNROLL for (int i = 0; i < Rows; ++i)
        ++inputs[i];
    }
    UNROLL for (int i = 0; i < Rows; ++i) UNROLL
      for (int j = 0; j < 2; ++j) y[i][starts[j] + row] = sum_lanes(totals[i][j]);
  }
}
