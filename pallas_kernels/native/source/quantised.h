// The product with a matrix of 4-bit or 8-bit codes, as pallas_kernels/quantised lays it out.
//
// Many rows of x get panels of decoded weights, as they would of plain ones. The codes are
// transposed while they are still packed in words, so that each lane has one output and one scale.
// A few rows take the dot products of quantised_dots.h.
#pragma once

#include "quantised_dots.h"

// Each kind of code gives the jth value of a word.
template <int Width> struct IntegerCode {
  static constexpr int kPerWord = 32 / Width;
  INLINE Floats value(Bits word, int j, const float*) {
    return __builtin_convertvector((Ints)(word >> Width * j & (1 << Width) - 1), Floats);
  }
};

struct TableCode {
  static constexpr int kPerWord = 8;
  INLINE Floats value(Bits word, int j, const float* table) {
    return look_up(table, word >> 4 * j);
  }
};

struct E4M3Code {
  static constexpr int kPerWord = 4;
  // Each code is read as a normal float. Only a subnormal one is then above the other candidate.
  INLINE Floats value(Bits word, int j, const float*) {
    const Bits top = word << (24 - 8 * j);
    const Floats normal = (Floats)((top >> 4 & 0x7f00000) + (120 << 23));
    return (Floats)((Bits)min(normal, 2 * normal - 0x1p-6f) | (top & 0x80000000));
  }
};

// Some words of a panel's rows, transposed, with the scales and zeros of the groups that they
// touch.
struct CodePanel {
  static constexpr int64_t kWords = 128;
  int64_t count, group_words, first_end;  // The first group ends at that word.
  Floats words[2 * kWords], scales[2 * (kWords + kLanes)], zeros[2 * (kWords + kLanes)];

  // Reads words [word, word + count) of the rows from `first`. Row `last` stands for later ones.
  __attribute__((noinline)) void read(const QuantisedMatrix& matrix, int64_t first, int64_t last,
                                      int64_t word) {
    const auto transpose = [&](const auto* array, int64_t width, int64_t start, int64_t columns,
                               Floats* to) {
      decltype(array) rows[kPanel];
      for (int j = 0; j < kPanel; ++j) rows[j] = array + min(first + j, last) * width;
      // Whole vectors are quicker to read, and may run on into the next row while there is one.
      const int64_t whole = round_up(columns, kLanes);
      const bool inside = rows[kPanel - 1] + start + whole <= array + matrix.codes.dims[0] * width;
      pack_panel<FloatMath>(rows, start, inside ? whole : columns, to);
    };
    const int64_t width = matrix.codes.dims[1] / 4, groups = matrix.scales.dims[1];
    group_words = width / groups;
    const int64_t group = word / group_words,
                  touched = (word + count - 1) / group_words + 1 - group;
    first_end = (group + 1) * group_words - word;
    transpose(static_cast<const float*>(matrix.codes.data), width, word, count, words);
    matrix.with_scales(
        [&](const auto* array) { transpose(array, groups, group, touched, scales); });
    if (matrix.zeros) transpose(matrix.zeros, groups, group, touched, zeros);
    else memset(zeros, 0, 2 * touched * sizeof(Floats));
  }
};

// Writes the weights as a panel of float32, or of bfloat16 pairs.
template <class Code>
NOINLINE void decode_panel(const CodePanel& from, const float* table, bool pairs, Floats* panel) {
  ROLLED for (int half = 0; half < 2; ++half) {
    Floats* to = panel + half;
    for (int64_t word = 0, group = 0, end = from.first_end; word < from.count;
         ++group, end += from.group_words) {
      const Floats scale = from.scales[2 * group + half], zero = from.zeros[2 * group + half];
      for (const int64_t stop = min(end, from.count); word < stop; ++word) {
        const Bits codes = (Bits)from.words[2 * word + half];
        Floats weights[Code::kPerWord];
        UNROLL for (int j = 0; j < Code::kPerWord; ++j)
          weights[j] = (Code::value(codes, j, table) - zero) * scale;
        if (kHasBfloatPairs && pairs) {
          UNROLL for (int j = 0; j < Code::kPerWord; j += 2, to += 2)
            *to = to_bfloat_pair(weights[j], weights[j + 1]);
        } else {
          UNROLL for (int j = 0; j < Code::kPerWord; ++j, to += 2)
            *to = weights[j];
        }
      }
    }
  }
}

// Holds the loops of one kind of code, so that the rest is compiled only once.
struct Decoder {
  int per_word;
  decltype(&decode_panel<TableCode>) to_panel;
  decltype(&multiply_codes<TableDot, 1, true>) uniform_dots, dots_of_one, dots_of_three;
  int (*input)(int, int);  // These two are for `lay_out`.
  float unit;

  template <class Code, class Dot> static Decoder of(int (*input)(int, int), float unit) {
    return {Code::kPerWord,
            decode_panel<Code>,
            multiply_codes<Dot, 1, true>,
            multiply_codes<Dot, 1, Dot::kIsFloat>,
            multiply_codes<Dot, 3, Dot::kIsFloat>,
            input,
            unit};
  }

  static Decoder of(const QuantisedMatrix& matrix, bool nibbles) {
    if (matrix.zeros && nibbles) return of<IntegerCode<4>, IntegerDot<4>>(IntegerDot<4>::input, 1);
    if (matrix.zeros) return of<IntegerCode<8>, IntegerDot<8>>(IntegerDot<8>::input, 1);
    if (matrix.scales.dtype == U8)
      return of<TableCode, E2M1Dot>(IntegerDot<4>::input, E2M1Dot::kUnit);
    if (nibbles) return of<TableCode, TableDot>(TableDot::input, TableDot::unit(matrix.table));
    return of<E4M3Code, E4M3Dot>(nullptr, 256);
  }
};

// Computes outputs [begin, end) through panels. The product's matrix starts at row `offset`.
template <class Math>
static void multiply_decoded(const Product<uint32_t>& p, const QuantisedMatrix& matrix,
                             const Decoder& decoder, int64_t offset, int64_t begin, int64_t end) {
  CodePanel codes;
  const auto pack = [&](int64_t first, int64_t start, int64_t count, Floats* panel) {
    const int64_t stop = (start + count) / decoder.per_word;
    for (int64_t word = start / decoder.per_word; word < stop; word += CodePanel::kWords) {
      codes.count = min(CodePanel::kWords, stop - word);
      codes.read(matrix, offset + first, offset + end - 1, word);
      decoder.to_panel(codes, matrix.table, Math::kPerWord == 2, panel);
      panel += 2 * CodePanel::kWords * decoder.per_word / Math::kPerWord;
    }
  };
  multiply_by_panels<Math>(p, begin, end, pack);
}

// Takes x, the codes, the row at which each group of x ends, and the scales. The next array holds
// an integer code's zeros, or else the value of each code. NVFP4, whose scales are the bytes of
// e4m3 floats, adds each row's global scale.
static Error quantised_matmul(const Call& call) {
  const bool is_nvfp4 = call.has(6, 1);
  REQUIRE(is_nvfp4 || call.has(5, 1));
  if (Error error = check_product(call)) return error;
  const Array &x = call.input(0), &codes = call.input(1), &ends = call.input(2),
              &scales = call.input(3), &last = call.input(4), &y = call.output(0);
  const int64_t inputs = x.dims[1], outputs = y.dims[1], words = codes.dims[1] / 4;
  const bool nibbles = inputs == 2 * codes.dims[1];
  REQUIRE(codes.dtype == U8 && (nibbles || inputs == codes.dims[1]));
  if (is_nvfp4) {
    REQUIRE(scales.dtype == U8 && last.is(F32, 16) && call.input(5).is(F32, codes.dims[0], 1));
  } else {
    REQUIRE(scales.dtype == F32 || scales.dtype == F16 || scales.dtype == BF16);
  }
  REQUIRE(scales.is(scales.dtype, codes.dims[0], kAny) && scales.dims[1] > 0);
  REQUIRE(inputs % (8 * scales.dims[1]) == 0);
  REQUIRE(last.is(U8, scales.dims[0], scales.dims[1]) || last.is(F32, nibbles ? 16 : 256));
  const QuantisedMatrix matrix{codes, scales, last.dtype == U8 ? last.as<uint8_t>() : nullptr,
                               last.as<float>()};
  const Decoder decoder = Decoder::of(matrix, nibbles);
  const bool pairs = kHasBfloatPairs && call.attribute("bfloat16_inputs");

  // A dot product's lane mixes codes from a run of so many words, which must share a scale.
  const int64_t run = is_nvfp4 ? 1 : decoder.input ? 4 : kLanes;
  const int64_t vectors = ceil_div(words, kLanes), group_words = words / scales.dims[1];
  const bool has_dots = !call.attribute("fixed_order") &&
                        scales.dims[1] <= DotProduct::kMostGroups &&
                        (group_words % run == 0 || group_words == words);
  const int32_t* group_ends = ends.as<int32_t>();
  const auto takes_dots = [&](int64_t group) {
    return has_dots && group_ends[group] - (group ? group_ends[group - 1] : 0) <= kFewRows;
  };

  // Each row of x that its product cannot take as it is gets another form here.
  const int64_t rows = group_ends[ends.dims[0] - 1], stride = vectors * sizeof(DotInputs) / 4;
  const int64_t tail_rows = words % kLanes ? min(ceil_div(kLanes, words), codes.dims[0]) : 0;
  const int64_t others = vectors * sizeof(LaneGroups) / 4 + tail_rows * words + kLanes;
  float* prepared = thread_scratch.floats(rows * stride + others);
  if (!prepared) return kOutOfMemory;
  const auto laid_out = [&](int64_t row) {
    return reinterpret_cast<DotInputs*>(prepared + row * stride);
  };
  const auto prepare = [&](int64_t from, int64_t to) -> Error {
    for (int64_t row = from, group = 0; row < to; ++row) {
      while (group_ends[group] <= row) ++group;
      const float* values = x.as<float>() + row * inputs;
      if (takes_dots(group))
        lay_out(values, inputs, kLanes * decoder.per_word, decoder.input, decoder.unit,
                laid_out(row));
      else if (pairs) to_bfloat16(values, inputs, laid_out(row));
    }
    return nullptr;
  };
  if (Error error = parallel_for(call, rows, 8 * rows * inputs, prepare)) return error;
  LaneGroups* lanes = reinterpret_cast<LaneGroups*>(prepared + rows * stride);
  for (int vector = 0; vector < vectors; ++vector) {
    const Ints word = min(vector * kLanes + lane_numbers(kEachLane), int(words - 1) + Ints{});
    const int first = vector * kLanes / int(group_words);
    lanes[vector] = {first, (Bits)(word / int(group_words) - first)};
  }
  const int64_t tail_row = codes.dims[0] - tail_rows;
  uint8_t* tail = reinterpret_cast<uint8_t*>(lanes + vectors);
  memcpy(tail, codes.as<uint32_t>() + tail_row * words, 4 * tail_rows * words);
  const DotProduct dots{matrix, lanes, vectors, tail_row, tail};
  const bool is_uniform = group_words % kLanes == 0 || group_words == words;

  const auto sums = [&](int64_t group, int64_t first, int64_t last, int64_t begin, int64_t end) {
    const int64_t offset = group * outputs;
    for (int64_t row = first; takes_dots(group) && row < last; row += 3) {
      const DotInputs* own[3];
      float* results[3];
      for (int i = 0; i < 3; ++i) {
        own[i] = laid_out(min(row + i, last - 1));
        results[i] = y.as<float>() + min(row + i, last - 1) * outputs - offset;
      }
      const auto of_one = is_uniform ? decoder.uniform_dots : decoder.dots_of_one;
      const auto multiply = row + 1 < last ? decoder.dots_of_three : of_one;
      multiply(dots, own, results, offset + begin, offset + end);
    }
    if (takes_dots(group)) return;
    Product<uint32_t> p{x.as<float>(), inputs, codes.as<uint32_t>(), y.as<float>(), outputs, rows,
                        inputs,        outputs};
    p.row_size = words;
    auto multiply = multiply_decoded<FloatMath>;
    if constexpr (kHasBfloatPairs)
      if (pairs) multiply = multiply_decoded<BfloatMath>, p.x = prepared, p.x_stride = stride;
    multiply(p.of_group(group).of_rows(first, last), matrix, decoder, offset, begin, end);
  };
  // Without its global scale, a weight of NVFP4 is exact even in bfloat16.
  const auto body = [&](int64_t group, int64_t first, int64_t last, int64_t begin, int64_t end) {
    sums(group, first, last, begin, end);
    for (int64_t row = first; is_nvfp4 && row < last; ++row) {
      const float* global_scales = call.input(5).as<float>() + group * outputs;
      float* results = y.as<float>() + row * outputs;
      for (int64_t at = begin; at < end; ++at) results[at] *= global_scales[at];
    }
  };
  return share_product(call, ends, inputs, outputs, body);
}
