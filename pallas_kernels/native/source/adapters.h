// Adds to each token's outputs what its LoRA adapter makes of its inputs.
#pragma once

#include "matmul.h"

constexpr int64_t kAdapterRows = 16;

template <class T> static Error add_adapters_as(const Call& call) {
  const Array &x = call.input(1), &a = call.input(2), &b = call.input(3), &y = call.output(0);
  const int64_t parts = a.dims[1], rank = a.dims[2], inputs = a.dims[3], outputs = b.dims[1];
  const int64_t listed = call.input(4).dims[1];
  const int32_t *start = call.input(4).as<int32_t>(), *length = start + listed,
                *slot = length + listed;
  const int32_t* widths = call.input(5).as<int32_t>();
  int64_t tiles = 0, tokens = 0, width = 0;
  for (; tiles < listed && length[tiles]; tokens += length[tiles++]) {
    REQUIRE(0 < length[tiles] && length[tiles] <= kAdapterRows);
    REQUIRE(0 <= start[tiles] && start[tiles] <= x.dims[0] - length[tiles]);
    REQUIRE(0 <= slot[tiles] && slot[tiles] < a.dims[0]);
  }
  for (int64_t part = 0; part < parts; width += widths[part++]) REQUIRE(widths[part] >= 0);
  REQUIRE(width == outputs);
  const int64_t work = (tokens + 8 * tiles) * rank * (parts * inputs + outputs);
  return parallel_for(call, tiles, work, [&](int64_t from, int64_t to) -> Error {
    const int64_t ranks = parts * rank;
    float* low = thread_scratch.floats(kAdapterRows * ranks);
    if (!low) return kOutOfMemory;
    for (int64_t tile = from; tile < to; ++tile) {
      const int64_t row = start[tile], rows = length[tile];
      const T *down = a.as<T>() + slot[tile] * ranks * inputs,
              *up = b.as<T>() + slot[tile] * outputs * rank;
      // Each product has one form for any number of rows, so a token's rounding is its own.
      multiply_by_dots<FloatMath, T>(
          {x.as<float>() + row * inputs, inputs, down, low, ranks, rows, inputs, ranks}, 0, ranks);
      float* sums = y.as<float>() + row * outputs;
      for (int64_t part = 0; part < parts; sums += widths[part], up += widths[part++] * rank)
        multiply<FloatMath, T>(
            {low + part * rank, ranks, up, sums, outputs, rows, rank, widths[part], true}, 0,
            widths[part], /*fixed_order=*/true);
    }
    return nullptr;
  });
}

// Takes y [tokens, out], which it updates in place, x [tokens, in], a [slots, parts, rank, in],
// b [slots, out, rank], the start, length and slot of each tile [3, tiles], and widths [parts].
static Error add_adapters(const Call& call) {
  REQUIRE(call.has(6, 1));
  const Array &x = call.input(1), &a = call.input(2), &b = call.input(3), &y = call.output(0);
  REQUIRE(y.data == call.input(0).data && y.is(F32, kAny, kAny) && x.is(F32, y.dims[0], kAny));
  REQUIRE(a.is(a.dtype, kAny, kAny, kAny, x.dims[1]) &&
          b.is(a.dtype, a.dims[0], y.dims[1], a.dims[2]));
  REQUIRE(call.input(4).is(S32, 3, kAny) && call.input(5).is(S32, a.dims[1]) && a.dims[2] > 0);
  if (a.dtype == F32) return add_adapters_as<float>(call);
  if (a.dtype == F16) return add_adapters_as<Float16>(call);
  REQUIRE(a.dtype == BF16);
  return add_adapters_as<Bfloat16>(call);
}
