// The inner loops that products and attention share.
//
// A word is 32 bits that hold one float32 or a pair of 16-bit values, and is typed as a float.
// A panel is kPanel rows of a matrix, transposed: for each word of the rows, two vectors.
#pragma once

#include "vectors.h"

constexpr int kPanel = 2 * kLanes;

// Each kind of arithmetic says how stored values become words, and how words are multiplied.
// At most kDepth words are summed in registers.
struct FloatMath {
  using Sums = Floats;
  static constexpr int64_t kPerWord = 1, kDepth = 1024;
  template <class T> INLINE Floats words(const T* from, int64_t count) {
    return widen(from, count);
  }
  INLINE Sums add(Sums sums, Floats a, Floats b) { return multiply_add(sums, a, b); }
};

struct BfloatMath {
  using Sums = Floats;
  static constexpr int64_t kPerWord = 2, kDepth = 1024;
  INLINE Floats words(const Bfloat16* from, int64_t count) {
    return load_part<Floats>(from, 2 * count);
  }
  INLINE Sums add(Sums sums, Floats a, Floats b) { return add_bfloat_pairs(sums, a, b); }
};

struct IntegerMath {
  using Sums = Ints;
  static constexpr int64_t kPerWord = 2, kDepth = 256;  // More could overflow 32 bits.
  INLINE Floats words(const int8_t* from, int64_t count) {
    return (Floats)widen(from, count);
  }
  INLINE Sums add(Sums sums, Floats a, Floats b) { return add_integer_pairs(sums, a, b); }
};

// Memory that will be read soon. An inner loop asks for it a little at a time, so that it arrives
// while the arithmetic runs.
struct Upcoming {
  uintptr_t address;
  int64_t step;  // Bytes for each call of fetch().

  void fetch() {
    prefetch_far(address);
    address += step;
  }
};

// Writes values [start, start + count) of the rows as a panel, padded to whole vectors of words.
template <class Math, class T>
NOINLINE void pack_panel(const T* const* rows, int64_t start, int64_t count, Floats* panel) {
  constexpr int kValues = kLanes * Math::kPerWord;
  for (int half = 0; half < 2; ++half, rows += kLanes) {
    Floats *to = panel + half, block[kLanes];
    for (int64_t done = 0; done < count; done += kValues, to += 2 * kLanes) {
      if (count - done >= kValues) {
        UNROLL for (int i = 0; i < kLanes; ++i)
          block[i] = Math::words(rows[i] + start + done, kValues);
      } else {
        Floats ends[kLanes];
        ROLLED
        for (int i = 0; i < kLanes; ++i)
          ends[i] = Math::words(rows[i] + start + done, count - done);
        UNROLL for (int i = 0; i < kLanes; ++i)
          block[i] = ends[i];
      }
      transpose(block);
      UNROLL for (int i = 0; i < kLanes; ++i)
        to[2 * i] = block[i];
    }
  }
}

// A product of some rows of x with a panel. Each result is summed word after word, so its rounding
// does not depend on the other rows.
struct PanelProduct {
  const float* x;
  int64_t x_stride;
  const Floats* panel;
  int64_t words;
  float* y;
  int64_t y_stride;
  bool adds;  // To y, in place of overwriting it.
};

// Memory delivers a cache line in about the time that a tile takes for so many words.
constexpr int kWordsPerFetch = kLanes == 16 ? 1 : 4;

template <class Math, int Rows>
NOINLINE void multiply_tile(const PanelProduct& p, Upcoming& upcoming) {
  typename Math::Sums sums[Rows][2] = {};
  const float* x = p.x;
  const Floats* panel = p.panel;
  const int64_t stride = p.x_stride;
  const auto add_word = [&]() __attribute__((always_inline)) {
    const Floats left = panel[0], right = panel[1];
    UNROLL for (int i = 0; i < Rows; ++i) {
      const Floats word = (Floats)(load<uint32_t>(x + i * stride) + Bits{});
      sums[i][0] = Math::add(sums[i][0], word, left);
      sums[i][1] = Math::add(sums[i][1], word, right);
    }
    ++x, panel += 2;
  };
  UNROLL for (int i = 0; i < Rows; ++i)
    __builtin_prefetch(p.y + i * p.y_stride, 1);
  Upcoming next = upcoming;
  for (int64_t left = p.words / kWordsPerFetch; left; --left) {
    next.fetch();
    UNROLL for (int i = 0; i < kWordsPerFetch; ++i)
      add_word();
  }
  ROLLED for (int64_t left = p.words % kWordsPerFetch; left; --left)
    add_word();
  upcoming = next;
  float* y = p.y;
  const int64_t y_stride = p.y_stride;
  const bool adds = p.adds;
  UNROLL for (int i = 0; i < Rows; ++i, y += y_stride) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Floats sum = __builtin_convertvector(sums[i][half], Floats);
      store(y + half * kLanes, adds ? load<Floats>(y + half * kLanes) + sum : sum);
    }
  }
}

// Multiplies `rows` rows, in tiles of nearly equal height: a low one would wait on its own sums.
template <class Math, int Rows = kRows>
static void multiply_panel(int64_t rows, PanelProduct p, Upcoming& upcoming) {
  while (rows && ceil_div(rows, ceil_div(rows, Rows)) == Rows) {
    multiply_tile<Math, Rows>(p, upcoming);
    rows -= Rows, p.x += Rows * p.x_stride, p.y += Rows * p.y_stride;
  }
  if constexpr (Rows > 1)
    if (rows) multiply_panel<Math, Rows - 1>(rows, p, upcoming);
}
