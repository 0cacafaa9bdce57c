// The product with a matrix of 4-bit or 8-bit codes, as pallas_kernels/quantised lays it out.
//
// The codes are transposed while they are still packed in words, so that each lane has one output
// and one scale. Many rows of x get a panel of decoded weights. A few rows multiply each weight as
// it is decoded. The weights are exact either way, and x stays in floating point.
#pragma once

#include "matmul.h"

// Each kind of code gives the jth value of a word, divided by unit(j).
template <int Width> struct IntegerCode {
  static constexpr int kPerWord = 32 / Width;
  // A code is converted where it lies within its half of the word, which saves a shift.
  static constexpr float unit(int j) { return 1.f / (1 << Width * j % 16); }
  INLINE Floats value(Bits word, int j, const float*) {
    const Bits half = Width * j < 16 ? word : word >> 16;
    return __builtin_convertvector((Ints)(half & ((1 << Width) - 1 << Width * j % 16)), Floats);
  }
};

struct TableCode {
  static constexpr int kPerWord = 8;
  static constexpr float unit(int) { return 1; }
  INLINE Floats value(Bits word, int j, const float* table) {
    return look_up(table, word >> 4 * j);
  }
};

struct E4M3Code {
  static constexpr int kPerWord = 4;
  static constexpr float unit(int) { return 1; }
  // A subnormal code is first read as a normal one. It alone is then above the second candidate.
  INLINE Floats value(Bits word, int j, const float*) {
    const Bits top = word << (24 - 8 * j);
    const Floats normal = (Floats)((top >> 4 & 0x7f00000) + (120 << 23));
    return (Floats)((Bits)min(normal, 2 * normal - 0x1p-6f) | (top & 0x80000000));
  }
};

// Some words of a panel's rows, transposed, with the scales and zeros of the groups that they touch.
struct CodePanel {
  static constexpr int64_t kWords = 128;
  int64_t count, group_words, first_end;  // The first group ends at that word.
  const float* table;
  Floats words[2 * kWords], scales[2 * (kWords + kLanes)], zeros[2 * (kWords + kLanes)];
};

struct QuantisedMatrix {
  const Array &codes, &scales;
  const uint8_t* zeros;  // Null for a code that has none.
  const float* table;

  // Transposes columns [start, start + count) of the rows from `first`, of which `last` is the last.
  template <class T>
  void transposed(const T* array, int64_t width, int64_t first, int64_t last, int64_t start,
                  int64_t count, Floats* panel) const {
    const T* rows[kPanel];
    for (int j = 0; j < kPanel; ++j) rows[j] = array + min(first + j, last) * width;
    // Whole vectors are quicker to read, and may run on into the next row while there is one.
    const int64_t whole = round_up(count, kLanes);
    const bool inside = rows[kPanel - 1] + start + whole <= array + codes.dims[0] * width;
    pack_panel<FloatMath>(rows, start, inside ? whole : count, panel);
  }

  __attribute__((noinline)) void read(int64_t first, int64_t last, int64_t word, int64_t count,
                                      CodePanel& panel) const {
    const int64_t words = codes.dims[1] / 4, groups = scales.dims[1], size = words / groups;
    const int64_t group = word / size, touched = (word + count - 1) / size + 1 - group;
    panel.count = count, panel.group_words = size, panel.first_end = (group + 1) * size - word;
    panel.table = table;
    transposed(codes.as<float>(), words, first, last, word, count, panel.words);
    const auto by_group = [&](const auto* array, Floats* to) {
      transposed(array, groups, first, last, group, touched, to);
    };
    if (scales.dtype == F32) by_group(scales.as<float>(), panel.scales);
    else if (scales.dtype == F16) by_group(scales.as<Float16>(), panel.scales);
    else by_group(scales.as<Bfloat16>(), panel.scales);
    if (zeros) by_group(zeros, panel.zeros);
    else memset(panel.zeros, 0, 2 * touched * sizeof(Floats));
  }
};

// Writes the weights as a panel of float32, or of bfloat16 pairs.
template <class Code, bool Pairs> NOINLINE void decode_panel(const CodePanel& from, Floats* panel) {
  for (int half = 0; half < 2; ++half) {
    Floats* to = panel + half;
    for (int64_t word = 0, group = 0, end = from.first_end; word < from.count;
         ++group, end += from.group_words) {
      const Floats scale = from.scales[2 * group + half], zero = from.zeros[2 * group + half];
      for (const int64_t stop = min(end, from.count); word < stop; ++word) {
        const Bits codes = (Bits)from.words[2 * word + half];
        Floats weights[Code::kPerWord];
        UNROLL for (int j = 0; j < Code::kPerWord; ++j)
          weights[j] = (Code::value(codes, j, from.table) * Code::unit(j) - zero) * scale;
        UNROLL for (int j = 0; j < Code::kPerWord; j += 1 + Pairs, to += 2)
          *to = Pairs ? to_bfloat_pair(weights[j], weights[j + 1]) : weights[j];
      }
    }
  }
}

// Adds the products with `Rows` rows of x to their totals. For each word of codes, a row holds its
// inputs times their units, and then the sum of the plain inputs, which the zero multiplies.
template <class Code, int Rows>
NOINLINE void add_directly(const CodePanel& from, const float* const* rows, Floats (*totals)[2],
                           Upcoming& upcoming) {
  constexpr int kWays = Rows == 1 ? 4 : 1;  // One row's sums would wait on each other.
  Upcoming next = upcoming;
  for (int64_t word = 0, group = 0, end = from.first_end; word < from.count;
       ++group, end += from.group_words) {
    Floats sums[Rows][2][kWays] = {};
    float plain[Rows] = {};
    for (const int64_t stop = min(end, from.count); word < stop; ++word) {
      const int64_t at = word * (Code::kPerWord + 1);
      UNROLL for (int n = 0; n < ceil_div(4 * kPanel, kCacheLine); ++n)
        next.fetch();
      UNROLL for (int j = 0; j < Code::kPerWord; ++j) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const Floats weight = Code::value((Bits)from.words[2 * word + half], j, from.table);
          UNROLL for (int i = 0; i < Rows; ++i) {
            Floats& sum = sums[i][half][j % kWays];
            sum = multiply_add(sum, weight, splat(rows[i][at + j]));
          }
        }
      }
      UNROLL for (int i = 0; i < Rows; ++i)
        plain[i] += rows[i][at + Code::kPerWord];
    }
    UNROLL for (int i = 0; i < Rows; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        Floats sum = sums[i][half][0] - from.zeros[2 * group + half] * plain[i];
        UNROLL for (int way = 1; way < kWays; ++way)
          sum += sums[i][half][way];
        totals[i][half] += sum * from.scales[2 * group + half];
      }
    }
  }
  upcoming = next;
}

// Holds the loops of one kind of code, so that the rest is compiled only once.
struct Decoder {
  int per_word;
  float (*unit)(int);
  void (*to_panel)(const CodePanel&, Floats*);
  decltype(&add_directly<TableCode, 1>) add_one, add_three;

  template <class Code> static Decoder of(bool pairs) {
    return {Code::kPerWord, Code::unit,
            pairs ? decode_panel<Code, kHasBfloatPairs> : decode_panel<Code, false>,
            add_directly<Code, 1>, add_directly<Code, 3>};
  }

  // Lays a row of x out as `add_directly` takes it.
  void spread(const float* x, int64_t words, float* to) const {
    float units[8];
    for (int j = 0; j < per_word; ++j) units[j] = unit(j);
    for (; words; --words) {
      float sum = 0;
      for (int j = 0; j < per_word; ++j) sum += *x, *to++ = *x++ * units[j];
      *to++ = sum;
    }
  }
};

// Computes outputs [begin, end) of a few rows. The product's matrix starts at row `offset`.
static void multiply_directly(const Product<uint32_t>& p, const QuantisedMatrix& matrix,
                              const Decoder& decoder, int64_t offset, int64_t begin, int64_t end) {
  CodePanel codes;
  for (int64_t first = begin; first < end; first += kPanel) {
    Floats totals[kFewRows][2] = {};
    Upcoming upcoming{reinterpret_cast<uintptr_t>(p.weight_row(first + kPanel)),
                      min(4 * kPanel, kCacheLine)};
    for (int64_t word = 0; word < p.row_size; word += CodePanel::kWords) {
      const int64_t count = min(CodePanel::kWords, p.row_size - word);
      matrix.read(offset + first, offset + end - 1, word, count, codes);
      for (int64_t row = 0; row < p.rows; row += 3) {
        const float* rows[3];
        for (int i = 0; i < 3; ++i)
          rows[i] = p.x + min(row + i, p.rows - 1) * p.x_stride + word * (decoder.per_word + 1);
        (row + 1 < p.rows ? decoder.add_three : decoder.add_one)(codes, rows, totals + row, upcoming);
      }
    }
    for (int64_t row = 0; row < p.rows; ++row)
      memcpy(p.y + row * p.y_stride + first, totals[row], 4 * min<int64_t>(kPanel, end - first));
  }
}

template <class Math>
static void multiply_decoded(const Product<uint32_t>& p, const QuantisedMatrix& matrix,
                             const Decoder& decoder, int64_t offset, int64_t begin, int64_t end) {
  CodePanel codes;
  const auto pack = [&](int64_t first, int64_t start, int64_t count, Floats* panel) {
    const int64_t stop = (start + count) / decoder.per_word;
    for (int64_t word = start / decoder.per_word; word < stop; word += CodePanel::kWords) {
      matrix.read(offset + first, offset + end - 1, word, min(CodePanel::kWords, stop - word), codes);
      decoder.to_panel(codes, panel);
      panel += 2 * CodePanel::kWords * decoder.per_word / Math::kPerWord;
    }
  };
  multiply_by_panels<Math>(p, begin, end, pack);
}

// Takes x, the codes, the row at which each group of x ends, and the scales. The last array holds
// an integer code's zeros, or else the value of each code.
static Error quantised_matmul(const Call& call) {
  REQUIRE(call.has(5, 1));
  if (Error error = check_product(call)) return error;
  const Array &x = call.input(0), &codes = call.input(1), &ends = call.input(2),
              &scales = call.input(3), &last = call.input(4), &y = call.output(0);
  const int64_t inputs = x.dims[1], outputs = y.dims[1], words = codes.dims[1] / 4;
  const bool nibbles = inputs == 2 * codes.dims[1], integer = last.dtype == U8;
  REQUIRE(codes.dtype == U8 && (nibbles || inputs == codes.dims[1]));
  REQUIRE(scales.dtype == F32 || scales.dtype == F16 || scales.dtype == BF16);
  REQUIRE(scales.is(scales.dtype, codes.dims[0], kAny) && scales.dims[1] > 0);
  REQUIRE(inputs % (8 * scales.dims[1]) == 0);
  REQUIRE(last.is(U8, scales.dims[0], scales.dims[1]) || last.is(F32, nibbles ? 16 : 256));
  const bool pairs = kHasBfloatPairs && call.attribute("bfloat16_inputs");
  const Decoder decoder = integer ? nibbles ? Decoder::of<IntegerCode<4>>(pairs)
                                            : Decoder::of<IntegerCode<8>>(pairs)
                          : nibbles ? Decoder::of<TableCode>(pairs)
                                    : Decoder::of<E4M3Code>(pairs);
  const QuantisedMatrix matrix{codes, scales, integer ? last.as<uint8_t>() : nullptr,
                               last.as<float>()};

  // Each row that its product cannot take as it is gets another form here.
  const int32_t* group_ends = ends.as<int32_t>();
  const int64_t rows = group_ends[ends.dims[0] - 1], stride = inputs + words + kLanes;
  const int64_t few = call.attribute("fixed_order") ? 0 : kFewRows;
  const auto is_few = [&](int64_t group) {
    return group_ends[group] - (group ? group_ends[group - 1] : 0) <= few;
  };
  float* prepared = thread_scratch.floats(rows * stride);
  if (!prepared) return kOutOfMemory;
  const auto prepare = [&](int64_t from, int64_t to) -> Error {
    for (int64_t row = from, group = 0; row < to; ++row) {
      while (group_ends[group] <= row) ++group;
      const float* values = x.as<float>() + row * inputs;
      if (is_few(group)) decoder.spread(values, words, prepared + row * stride);
      else if (pairs) to_bfloat16(values, inputs, prepared + row * stride);
    }
    return nullptr;
  };
  if (Error error = parallel_for(call, rows, 8 * rows * inputs, prepare)) return error;

  const auto body = [&](int64_t group, int64_t first, int64_t last, int64_t begin, int64_t end) {
    Product<uint32_t> p{prepared, stride, codes.as<uint32_t>(), y.as<float>(),
                        outputs,  rows,   inputs,               outputs};
    p.row_size = words;
    if (!is_few(group) && !pairs) p.x = x.as<float>(), p.x_stride = inputs;
    auto multiply = is_few(group) ? multiply_directly : multiply_decoded<FloatMath>;
    if constexpr (kHasBfloatPairs)
      if (pairs && !is_few(group)) multiply = multiply_decoded<BfloatMath>;
    multiply(p.of_group(group).of_rows(first, last), matrix, decoder, group * outputs, begin, end);
  };
  return share_product(call, ends, inputs, outputs, body);
}
