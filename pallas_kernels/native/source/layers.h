// What a layer does to each token between its products. XLA would also compute a bucket's padding,
// and compile these again for each bucket. All take the count of real rows as their second array.
#pragma once

#include "threads.h"

// Calls body(row) for the real rows of the first array, which must be float32.
template <class Body> static Error for_each_row(const Call& call, const Body& body) {
  const Array &x = call.input(0), &count = call.input(1);
  REQUIRE(count.is(S32, 1));
  const int64_t rows = *count.as<int32_t>();
  REQUIRE(0 <= rows && rows <= x.dims[0]);
  int64_t work = 8 * rows;
  for (int64_t axis = 1; axis < x.rank; ++axis) work *= x.dims[axis];
  return parallel_for(call, rows, work, [&](int64_t from, int64_t to) -> Error {
    for (int64_t row = from; row < to; ++row) body(row);
    return nullptr;
  });
}

// Adds two arrays [rows, width].
static Error add(const Call& call) {
  REQUIRE(call.has(3, 1));
  const Array &a = call.input(0), &b = call.input(2), &y = call.output(0);
  REQUIRE(a.is(F32, kAny, kAny) && b.is(F32, a.dims[0], a.dims[1]) &&
          y.is(F32, a.dims[0], a.dims[1]));
  return for_each_row(call, [&](int64_t row) {
    for (int64_t left = a.dims[1], at = row * left; left > 0; at += kLanes, left -= kLanes)
      store_part(y.as<float>() + at, 4 * left,
                 widen(a.as<float>() + at, left) + widen(b.as<float>() + at, left));
  });
}

// Normalises x [rows, groups, width] along its last axis, and multiplies it by gain [width].
static Error rms_norm(const Call& call) {
  REQUIRE(call.has(3, 1));
  const Array &x = call.input(0), &gain = call.input(2), &y = call.output(0);
  REQUIRE(x.is(F32, kAny, kAny, kAny) && y.is(F32, x.dims[0], x.dims[1], x.dims[2]));
  REQUIRE(gain.is(F32, x.dims[2]));
  const int64_t groups = x.dims[1], width = x.dims[2];
  const float eps = call.attribute("eps"), *gains = gain.as<float>();
  return for_each_row(call, [&](int64_t row) {
    for (int64_t group = row * groups; group < (row + 1) * groups; ++group) {
      const float* from = x.as<float>() + group * width;
      float* to = y.as<float>() + group * width;
      Floats squares{};
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats values = widen(from + i, width - i);
        squares += values * values;
      }
      const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
      for (int64_t i = 0; i < width; i += kLanes)
        store_part(to + i, 4 * (width - i),
                   widen(from + i, width - i) * scale * widen(gains + i, width - i));
    }
  });
}

INLINE Floats times_sigmoid(Floats x, Floats logit) {
  const Floats decay = exp_negative(-max(logit, -logit));
  return x * (logit < 0 ? decay : splat(1)) / (1 + decay);
}

// Maps x [rows, 2 * width] to the activation of its first half times its second half.
// The activation is SiLU, or GELU in its tanh form, which is also x times a sigmoid.
static Error gated(const Call& call) {
  REQUIRE(call.has(2, 1));
  const Array &x = call.input(0), &y = call.output(0);
  REQUIRE(y.is(F32, kAny, kAny) && x.is(F32, y.dims[0], 2 * y.dims[1]));
  const int64_t width = y.dims[1];
  const bool gelu = call.attribute("gelu");
  return for_each_row(call, [&](int64_t row) {
    const float* from = x.as<float>() + 2 * row * width;
    float* to = y.as<float>() + row * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats gate = widen(from + i, width - i), up = widen(from + width + i, width - i);
      const Floats logit = gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate;
      store_part(to + i, 4 * (width - i), times_sigmoid(gate, logit) * up);
    }
  });
}

// Gives the cosines and sines [2, rows, pairs] of angles [rows, pairs].
static Error cos_sin(const Call& call) {
  REQUIRE(call.has(2, 1));
  const Array &angles = call.input(0), &y = call.output(0);
  REQUIRE(angles.is(F32, kAny, kAny) && y.is(F32, 2, angles.dims[0], angles.dims[1]));
  const int64_t pairs = angles.dims[1];
  float *cosines = y.as<float>(), *sines = cosines + angles.dims[0] * pairs;
  return for_each_row(call, [&](int64_t row) {
    for (int64_t at = row * pairs; at < (row + 1) * pairs; ++at) {
      const float angle = angles.as<float>()[at];
      cosines[at] = __builtin_cosf(angle), sines[at] = __builtin_sinf(angle);
    }
  });
}

// Deals the heads of x [rows, heads, head_dim] out to the results, in order. The first two results
// are rotated by the cosines and sines in turns [2, rows, pairs].
static Error rotate_heads(const Call& call) {
  REQUIRE(call.args.size == 3);
  const Array &x = call.input(0), &turns = call.input(2);
  REQUIRE(x.is(F32, kAny, kAny, kAny) && turns.is(F32, 2, x.dims[0], kAny));
  const int64_t dim = x.dims[2], pairs = turns.dims[2];
  int64_t heads = 0;
  for (int part = 0; part < call.rets.size; ++part) {
    REQUIRE(call.output(part).is(F32, x.dims[0], kAny, dim));
    heads += call.output(part).dims[1];
  }
  REQUIRE(heads == x.dims[1] && 2 * pairs <= dim);
  return for_each_row(call, [&](int64_t row) {
    const float *cosines = turns.as<float>() + row * pairs, *sines = cosines + x.dims[0] * pairs;
    const float* from = x.as<float>() + row * heads * dim;
    for (int part = 0; part < call.rets.size; ++part) {
      const int64_t own = call.output(part).dims[1], turned = part < 2 ? pairs : 0;
      float* to = call.output(part).as<float>() + row * own * dim;
      for (int64_t head = 0; head < own; ++head, from += dim, to += dim) {
        for (int64_t i = 0, left = turned; left > 0; i += kLanes, left -= kLanes) {
          const Floats cos = widen(cosines + i, left), sin = widen(sines + i, left);
          const Floats first = widen(from + i, left), second = widen(from + pairs + i, left);
          store_part(to + i, 4 * left, first * cos - second * sin);
          store_part(to + pairs + i, 4 * left, second * cos + first * sin);
        }
        memcpy(to + 2 * turned, from + 2 * turned, 4 * (dim - 2 * turned));
      }
    }
  });
}
