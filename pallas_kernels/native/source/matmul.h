// y [rows, outputs] = x [rows, inputs] times the transpose of weights [outputs, inputs].
//
// Weights are read as checkpoints lay them out, so the engine, a trainer and a saved file share one
// array. Many rows go through panels, which are made on the way and stay in the cache. A few rows
// wait for memory anyway, and take plain dot products.
//
// For a mixture of experts, the rows come in groups, and the weights hold a matrix for each group.
#pragma once

#include "panels.h"
#include "threads.h"

constexpr int64_t kRowBlock = 192;  // So many rows of x stay in the cache.
constexpr int64_t kFewRows = 6;
constexpr int kSections = 4;
constexpr int64_t kReadAhead = 512;         // Bytes.
constexpr float kLargestInput = 127 * 254;  // As in the XLA form, whose inputs have two digits.

template <class T> struct Product {
  const float* x;  // Words. A row is padded with zeros to whole vectors, or else has `inputs`.
  int64_t x_stride;
  const T* weights;
  float* y;
  int64_t y_stride, rows, inputs, outputs;
  bool adds = false;  // To y, in place of overwriting it. Only panels can.
  // For integers: what a unit stands for in each row of x, and in each row of the weights.
  const float *steps = nullptr, *peaks = nullptr;
  int64_t row_size = inputs;  // Of the weights. It is less where a T holds several.

  // Past the last output, the last is read again, and the results are dropped.
  const T* weight_row(int64_t output) const {
    return weights + min(output, outputs - 1) * row_size;
  }

  Product of_rows(int64_t first, int64_t last) const {
    Product part = *this;
    part.x += first * x_stride, part.y += first * y_stride, part.rows = last - first;
    if (steps) part.steps += first;
    return part;
  }

  Product of_group(int64_t group) const {
    Product part = *this;
    part.weights += group * outputs * row_size;
    if (peaks) part.peaks += group * outputs;
    return part;
  }

  // Turns the sums of integers for outputs [begin, end) into what they stand for.
  void scale(int64_t begin, int64_t end) const {
    for (int64_t row = 0; sizeof(T) == 1 && steps && row < rows; ++row) {
      for (int64_t at = begin; at < end; at += kLanes) {
        float* sums = y + row * y_stride + at;
        const Floats scales = widen(peaks + at, end - at) * steps[row];
        store_part(sums, 4 * (end - at), widen(sums, end - at) * scales);
      }
    }
  }
};

// Computes the outputs first, first + section, ... below `end` for `Rows` rows from `row`.
template <class Math, int Rows, class T>
NOINLINE void dot_tile(const Product<T>& p, int64_t row, int64_t first, int64_t section,
                     int64_t end) {
  constexpr int64_t kValues = kLanes * Math::kPerWord;
  const int64_t whole = p.inputs / kValues * kValues, rest = p.inputs - whole, stride = p.x_stride;
  const T* weights[kSections];
  UNROLL for (int j = 0; j < kSections; ++j)
    weights[j] = p.weight_row(first + j * section);
  const float* x = p.x + row * stride;
  Floats totals[Rows][kSections] = {};
  for (int64_t at = 0; at < whole;) {
    typename Math::Sums sums[Rows][kSections] = {};
    const int64_t stop = min(whole, at + Math::kDepth * kValues);
    for (; at < stop; at += kValues, x += kLanes) {
      Floats words[Rows];
      UNROLL for (int i = 0; i < Rows; ++i)
        words[i] = load<Floats>(x + i * stride);
      UNROLL for (int j = 0; j < kSections; ++j) {
        prefetch(reinterpret_cast<uintptr_t>(weights[j] + at) + kReadAhead);
        const Floats weight = Math::words(weights[j] + at, kValues);
        UNROLL for (int i = 0; i < Rows; ++i)
          sums[i][j] = Math::add(sums[i][j], words[i], weight);
      }
    }
    UNROLL for (int i = 0; i < Rows; ++i) UNROLL
      for (int j = 0; j < kSections; ++j)
        totals[i][j] += __builtin_convertvector(sums[i][j], Floats);
  }
  for (int i = 0; i < Rows; ++i) {
    for (int64_t j = 0; j < kSections && first + j * section < end; ++j) {
      Floats total = totals[i][j];
      if (rest) {
        const Floats words = load_part<Floats>(x + i * stride, 4 * ceil_div(rest, Math::kPerWord));
        const Floats weight = Math::words(weights[j] + whole, rest);
        total += __builtin_convertvector(Math::add(typename Math::Sums{}, words, weight), Floats);
      }
      p.y[(row + i) * p.y_stride + first + j * section] = sum_lanes(total);
    }
  }
}

// A core reads several distant streams faster than one, so the outputs are cut into sections.
template <class Math, class T>
NOINLINE void multiply_by_dots(const Product<T>& p, int64_t begin, int64_t end) {
  constexpr decltype(&dot_tile<Math, 1, T>) kTiles[] = {dot_tile<Math, 1, T>, dot_tile<Math, 2, T>,
                                                        dot_tile<Math, 3, T>};
  const int64_t section = ceil_div(end - begin, kSections);
  for (int64_t first = begin; first < begin + section; ++first)
    for (int64_t row = 0; row < p.rows; row += 3)
      kTiles[min<int64_t>(p.rows - row, 3) - 1](p, row, first, section, end);
  p.scale(begin, end);
}

// pack(first, start, count, panel) makes a panel of inputs [start, start + count), for the outputs
// from `first`. Every start is a multiple of 8.
template <class Math, class T, class Pack>
NOINLINE void multiply_by_panels(const Product<T>& p, int64_t begin, int64_t end,
                                 const Pack& pack) {
  Floats panel[2 * Math::kDepth];
  float edge[kRowBlock * kPanel];  // Takes the results of a last panel that is not full.
  const int64_t words = ceil_div(p.inputs, Math::kPerWord);
  const int64_t depth = round_up(ceil_div(words, ceil_div(words, Math::kDepth)), max(kLanes, 8));
  const int64_t fetches = max<int64_t>(ceil_div(p.rows, kRows) * (words / kWordsPerFetch), 1);
  const int64_t step = min<int64_t>(ceil_div(kPanel * p.row_size * sizeof(T), fetches), kCacheLine);
  for (int64_t first = begin; first < end; first += kPanel) {
    Upcoming upcoming{reinterpret_cast<uintptr_t>(p.weight_row(first + kPanel)), step};
    const bool full = first + kPanel <= end;
    float* y = p.y + first;
    for (int64_t i = 0; !full && p.adds && i < p.rows; ++i)
      memcpy(edge + i * kPanel, y + i * p.y_stride, 4 * (end - first));
    for (int64_t word = 0; word < words; word += depth) {
      const int64_t start = word * Math::kPerWord;
      pack(first, start, min(depth * Math::kPerWord, p.inputs - start), panel);
      multiply_panel<Math>(p.rows,
                           {p.x + word, p.x_stride, panel, min(depth, words - word),
                            full ? y : edge, full ? p.y_stride : kPanel, p.adds || word > 0},
                           upcoming);
    }
    for (int64_t i = 0; !full && i < p.rows; ++i)
      memcpy(y + i * p.y_stride, edge + i * kPanel, 4 * (end - first));
    p.scale(first, min(first + kPanel, end));
  }
}

// Computes outputs [begin, end) of at most kRowBlock rows, on this thread.
template <class Math, class T>
static void multiply(const Product<T>& p, int64_t begin, int64_t end, bool fixed_order) {
  if (!fixed_order && p.rows <= kFewRows) return multiply_by_dots<Math>(p, begin, end);
  const auto pack = [&](int64_t first, int64_t start, int64_t count, Floats* panel) {
    const T* weights[kPanel];
    for (int j = 0; j < kPanel; ++j) weights[j] = p.weight_row(first + j);
    pack_panel<Math>(weights, start, count, panel);
  };
  multiply_by_panels<Math>(p, begin, end, pack);
}

// Shares a product among the threads. body(group, first row, last row, begin, end) computes outputs
// [begin, end) of at most kRowBlock rows. `ends` has the row at which each group ends.
template <class Body>
static Error share_product(const Call& call, const Array& ends, int64_t inputs, int64_t outputs,
                           const Body& body) {
  const int32_t* end = ends.as<int32_t>();
  const int64_t groups = ends.dims[0], panels = ceil_div(outputs, kPanel);
  const auto size_of = [&](int64_t group) { return end[group] - (group ? end[group - 1] : 0); };
  // Many rows are cut into even blocks. Each thread then has rows of its own, as it does in the
  // kernels before and after this one. The panels of all the blocks are numbered in one row.
  const auto multiply_panels = [&](int64_t from, int64_t to) -> Error {
    for (int64_t group = 0; group < groups && to > 0; ++group) {
      const int64_t size = size_of(group), blocks = ceil_div(size, kRowBlock);
      for (int64_t block = 0; block < blocks; ++block, from -= panels, to -= panels) {
        if (from >= panels || to <= 0) continue;
        const int64_t first = end[group] - size;
        body(group, first + size * block / blocks, first + size * (block + 1) / blocks,
             max<int64_t>(from, 0) * kPanel, min(to * kPanel, outputs));
      }
    }
    return nullptr;
  };
  int64_t blocks = 0;
  for (int64_t group = 0; group < groups; ++group) blocks += ceil_div(size_of(group), kRowBlock);
  // Reading a weight from memory costs about as much as a few multiplications.
  const int64_t work = (end[groups - 1] + 4 * blocks) * inputs * outputs;
  return parallel_for(call, blocks * panels, work, multiply_panels);
}

// Checks the arrays that every product has: x, the weights, the ends of the groups, and y.
static Error check_product(const Call& call) {
  const Array &x = call.input(0), &weights = call.input(1), &ends = call.input(2),
              &y = call.output(0);
  REQUIRE(x.is(F32, kAny, kAny) && x.dims[1] > 0 && weights.is(weights.dtype, kAny, kAny));
  REQUIRE(y.is(F32, x.dims[0], kAny) && ends.is(S32, kAny) && ends.dims[0] > 0);
  REQUIRE(y.dims[1] * ends.dims[0] == weights.dims[0]);
  for (int64_t group = 0, start = 0; group < ends.dims[0]; start = ends.as<int32_t>()[group++])
    REQUIRE(start <= ends.as<int32_t>()[group] && ends.as<int32_t>()[group] <= x.dims[0]);
  return nullptr;
}

// Rounds a row to 16-bit integers, and returns what one of them stands for.
static float to_integers(const float* x, int64_t count, void* to) {
  Ints sizes{};  // As integers, NaN is the largest.
  for (int64_t at = 0; at < count; at += kLanes)
    sizes = max(sizes, (Ints)widen(x + at, count - at) & 0x7fffffff);
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, sizes[lane]);
  const float step = load<float>(&largest) / kLargestInput, scale = step > 0 ? 1 / step : 0;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats rounded = widen(x + at, count - at) * scale + 0x1.8p23f;  // Its low bits.
    store(static_cast<int16_t*>(to) + at, __builtin_convertvector((Bits)rounded, Halves));
  }
  return step;
}

template <class Math, class T> static Error matmul_as(const Call& call) {
  const Array &x = call.input(0), &weights = call.input(1), &y = call.output(0);
  const int32_t* ends = call.input(2).as<int32_t>();
  const int64_t groups = call.input(2).dims[0], rows = ends[groups - 1];
  const int64_t outputs = y.dims[1], inputs = weights.dims[1];
  Product<T> p{x.as<float>(), inputs, weights.as<T>(), y.as<float>(),
               outputs,       rows,   inputs,          outputs};
  if constexpr (Math::kPerWord == 2) {
    p.x_stride = round_up(inputs, kLanes) / 2;
    float* words = thread_scratch.floats(rows * (p.x_stride + 1));
    if (!words) return kOutOfMemory;
    float* steps = words + rows * p.x_stride;
    const auto round_rows = [&](int64_t from, int64_t to) -> Error {
      for (int64_t row = from; row < to; ++row) {
        const float* values = x.as<float>() + row * inputs;
        float* rounded = words + row * p.x_stride;
        if (sizeof(T) == 1) steps[row] = to_integers(values, inputs, rounded) / 127;
        else to_bfloat16(values, inputs, rounded);
      }
      return nullptr;
    };
    if (Error error = parallel_for(call, rows, 8 * rows * inputs, round_rows)) return error;
    p.x = words;
    if (sizeof(T) == 1) p.steps = steps, p.peaks = call.input(3).as<float>();
  }
  const bool fixed_order = call.attribute("fixed_order");
  const auto body = [&](int64_t group, int64_t first, int64_t last, int64_t begin, int64_t end) {
    multiply<Math>(p.of_group(group).of_rows(first, last), begin, end, fixed_order);
  };
  return share_product(call, call.input(2), inputs, outputs, body);
}

// Takes x, the weights, the row at which each group of x ends, and for int8 the peak of each row of
// the weights. Rows of y after the last group are left as they were found.
static Error matmul(const Call& call) {
  REQUIRE(call.has(3, 1) || call.has(4, 1));
  if (Error error = check_product(call)) return error;
  const Array& weights = call.input(1);
  REQUIRE(weights.dims[1] == call.input(0).dims[1]);
  REQUIRE(weights.dtype != S8 || (call.has(4, 1) && call.input(3).is(F32, weights.dims[0])));
  if (weights.dtype == S8) return matmul_as<IntegerMath, int8_t>(call);
  if (weights.dtype == F32) return matmul_as<FloatMath, float>(call);
  if (weights.dtype == F16) return matmul_as<FloatMath, Float16>(call);
  REQUIRE(weights.dtype == BF16);
  if constexpr (kHasBfloatPairs)
    if (call.attribute("bfloat16_inputs")) return matmul_as<BfloatMath, Bfloat16>(call);
  return matmul_as<FloatMath, Bfloat16>(call);
}
