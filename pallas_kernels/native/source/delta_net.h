// The gated delta net of pallas_kernels/delta_net/base.py, which also describes the work list.
// Threads take heads, and go token by token: a head's state stays in the cache meanwhile, and that
// needs fewer multiplications than solving for a chunk at once.
#pragma once

#include "layers.h"

struct StateSegment {
  int32_t start, length, source, target;
};

// Calls body(segment, head) for every head of every segment. A head costs `work` for each token.
template <class Body>
static Error for_each_segment(const Call& call, int64_t heads, int64_t work, const Body& body) {
  const Array &state = call.input(0), &list = call.input(1);
  const int64_t slots = state.dims[0], tokens = call.input(2).dims[0];
  REQUIRE(list.is(S32, kAny, 4) && list.dims[0] >= tokens);
  REQUIRE(call.output(0).data == state.data);
  const StateSegment *ordered = list.as<StateSegment>(), *singles = ordered + tokens;
  int64_t counts[2] = {}, ordered_tokens = 0;
  for (int64_t i = 0; i < list.dims[0]; ++i) {
    const StateSegment& each = ordered[i];
    if (each.length <= 0) continue;
    REQUIRE(each.start >= 0 && each.start + int64_t(each.length) <= tokens);
    REQUIRE(each.source < slots && each.target >= 0 && each.target < slots);
    REQUIRE(i == (i < tokens ? counts[0]++ : tokens + counts[1]++));
    ordered_tokens += i < tokens ? each.length : 0;
  }
  const auto in_order = [&](int64_t from, int64_t to) -> Error {
    for (int64_t head = from; head < to; ++head)
      for (int64_t i = 0; i < counts[0]; ++i) body(ordered[i], head);
    return nullptr;
  };
  const auto at_once = [&](int64_t from, int64_t to) -> Error {
    for (int64_t i = from; i < to; ++i) body(singles[i / heads], i % heads);
    return nullptr;
  };
  if (Error error = parallel_for(call, heads, ordered_tokens * heads * work, in_order))
    return error;
  return parallel_for(call, counts[1] * heads, counts[1] * heads * work, at_once);
}

// Convolves x [tokens, channels] with taps [width, channels], applies SiLU, and gives each head of
// Q and K the length 1. The state is [slots, (width - 1) * channels]. Without `corrects`, the
// lengths stay, and the taps have two more rows, of which the first is a bias.
static Error convolve(const Call& call) {
  REQUIRE(call.has(4, 2));
  const Array &state = call.input(0), &x = call.input(2), &taps = call.input(3),
              &y = call.output(1);
  REQUIRE(x.is(F32, kAny, kAny) && y.is(F32, x.dims[0], x.dims[1]) &&
          taps.is(F32, kAny, x.dims[1]));
  const bool corrects = call.attribute("corrects");
  const int64_t channels = x.dims[1], kept = taps.dims[0] - (corrects ? 1 : 3);
  const int64_t key_dim = call.attribute("key_dim");
  const int64_t normalised = corrects ? 2 * int64_t(call.attribute("key_heads")) : 0;
  const float eps = call.attribute("eps");
  REQUIRE(state.is(F32, kAny, kept * channels) && kept >= 0 && key_dim > 0);
  // V is cut into pieces as wide as a key head, too.
  const int64_t pieces = ceil_div(channels, key_dim);
  return for_each_segment(
      call, pieces, 32 * key_dim, [&](const StateSegment& segment, int64_t piece) {
        const int64_t first = piece * key_dim, end = min(first + key_dim, channels);
        // Reads the input of a token of the segment. Those before its start are in the state.
        const auto input = [&](int64_t token, int64_t i) {
          if (token >= 0)
            return widen(x.as<float>() + (segment.start + token) * channels + i, end - i);
          if (segment.source < 0) return Floats{};
          return widen(state.as<float>() + ((segment.source + 1) * kept + token) * channels + i,
                       end - i);
        };
        for (int64_t token = 0; token < segment.length; ++token) {
          float* to = y.as<float>() + (segment.start + token) * channels;
          Floats squares{};
          for (int64_t i = first; i < end; i += kLanes) {
            Floats sum{};
            for (int64_t tap = 0; tap <= kept; ++tap)
              sum += input(token - kept + tap, i) *
                     widen(taps.as<float>() + tap * channels + i, end - i);
            if (!corrects) sum += widen(taps.as<float>() + (kept + 1) * channels + i, end - i);
            sum = times_sigmoid(sum, sum);
            squares += sum * sum;
            store_part(to + i, 4 * (end - i), sum);
          }
          if (piece >= normalised) continue;
          const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) + eps);
          for (int64_t i = first; i < end; i += kLanes)
            store_part(to + i, 4 * (end - i), widen(to + i, end - i) * scale);
        }
        // The oldest goes first, so in place each is read before it is overwritten.
        for (int64_t age = 0; age < kept; ++age)
          for (int64_t i = first; i < end; i += kLanes)
            store_part(state.as<float>() + (segment.target * kept + age) * channels + i,
                       4 * (end - i), input(segment.length - kept + age, i));
      });
}

// One token's part in one head.
struct DeltaToken {
  const float *q, *k, *v;
  float decay, beta, *out;
};

// Updates a strip [key_dim, columns] of a head's matrix, which is at most `Vectors` vectors wide.
template <int Vectors>
INLINE void update_strip(const float* from, float* to, int64_t key_dim, int64_t columns,
                               const DeltaToken& token) {
  Floats recalled[Vectors] = {}, seen[Vectors] = {}, u[Vectors], overlap{};
  for (int64_t row = 0; row < key_dim; ++row) {
    UNROLL for (int i = 0; i < Vectors; ++i) {
      const Floats s = widen(from + row * columns + i * kLanes, columns - i * kLanes);
      recalled[i] += s * token.k[row], seen[i] += s * token.q[row];
    }
  }
  for (int64_t i = 0; i < key_dim; i += kLanes)
    overlap += widen(token.q + i, key_dim - i) * widen(token.k + i, key_dim - i);
  const float q_dot_k = sum_lanes(overlap), scale = 1 / __builtin_sqrtf(key_dim);
  UNROLL for (int i = 0; i < Vectors; ++i) {
    const int64_t left = columns - i * kLanes;
    u[i] = token.beta * (widen(token.v + i * kLanes, left) - token.decay * recalled[i]);
    store_part(token.out + i * kLanes, 4 * left, (token.decay * seen[i] + q_dot_k * u[i]) * scale);
  }
  const float decay = token.decay;
  for (int64_t row = 0; row < key_dim; ++row) {
    const float k = token.k[row];
    UNROLL for (int i = 0; i < Vectors; ++i) {
      const int64_t at = row * columns + i * kLanes, left = columns - i * kLanes;
      store_part(to + at, 4 * left, decay * widen(from + at, left) + k * u[i]);
    }
  }
}

// Does the same without the correction, and so passes over the strip only once.
template <int Vectors>
INLINE void add_to_strip(const float* from, float* to, int64_t key_dim, int64_t columns,
                         const DeltaToken& token) {
  Floats seen[Vectors] = {}, u[Vectors];
  UNROLL for (int i = 0; i < Vectors; ++i)
    u[i] = token.beta * widen(token.v + i * kLanes, columns - i * kLanes);
  const float decay = token.decay;
  for (int64_t row = 0; row < key_dim; ++row) {
    const float k = token.k[row], q = token.q[row];
    UNROLL for (int i = 0; i < Vectors; ++i) {
      const int64_t at = row * columns + i * kLanes, left = columns - i * kLanes;
      const Floats s = decay * widen(from + at, left) + k * u[i];
      store_part(to + at, 4 * left, s);
      seen[i] += s * q;
    }
  }
  UNROLL for (int i = 0; i < Vectors; ++i)
    store_part(token.out + i * kLanes, 4 * (columns - i * kLanes), seen[i]);
}

// Takes what `convolve` gave, and log_decay and beta [tokens, heads], to [tokens, heads,
// value_dim]. A head's matrix is stored as strips of columns, one after another, each of which fits
// the cache. The caller adds Mamba-2's skip.
static Error delta_rule(const Call& call) {
  REQUIRE(call.has(5, 2));
  const Array &state = call.input(0), &x = call.input(2), &y = call.output(1);
  const Array &log_decay = call.input(3), &beta = call.input(4);
  REQUIRE(y.is(F32, kAny, kAny, kAny));
  const int64_t tokens = y.dims[0], heads = y.dims[1], value_dim = y.dims[2];
  const int64_t key_heads = call.attribute("key_heads"), key_dim = call.attribute("key_dim");
  const int64_t keys = key_heads * key_dim, channels = 2 * keys + heads * value_dim;
  const int64_t size = key_dim * value_dim;
  const bool corrects = call.attribute("corrects");
  REQUIRE(key_heads > 0 && heads % key_heads == 0 && state.is(F32, kAny, heads * size));
  REQUIRE(x.is(F32, tokens, channels) && log_decay.is(F32, tokens, heads) &&
          beta.is(F32, tokens, heads));
  return for_each_segment(call, heads, 4 * size, [&](const StateSegment& segment, int64_t head) {
    constexpr int64_t kWide = 4 * kLanes;
    float* target = state.as<float>() + (segment.target * heads + head) * size;
    const float* source = target;
    if (segment.source < 0) memset(target, 0, 4 * size);
    else source = state.as<float>() + (segment.source * heads + head) * size;
    for (int64_t column = 0, columns; column < value_dim; column += columns) {
      columns = value_dim - column >= kWide ? kWide : min<int64_t>(value_dim - column, kLanes);
      const float* from = source + column * key_dim;
      float* to = target + column * key_dim;
      for (int64_t t = segment.start; t < segment.start + segment.length; ++t, from = to) {
        const float* row = x.as<float>() + t * channels;
        const float* q = row + head / (heads / key_heads) * key_dim;
        const int64_t own = t * heads + head;
        const DeltaToken token{q,
                               q + keys,
                               row + 2 * keys + head * value_dim + column,
                               __builtin_expf(log_decay.as<float>()[own]),
                               beta.as<float>()[own],
                               y.as<float>() + own * value_dim + column};
        if (corrects && columns == kWide) update_strip<4>(from, to, key_dim, kWide, token);
        else if (corrects) update_strip<1>(from, to, key_dim, columns, token);
        else if (columns == kWide) add_to_strip<4>(from, to, key_dim, kWide, token);
        else if (columns == kLanes) add_to_strip<1>(from, to, key_dim, kLanes, token);
        else add_to_strip<1>(from, to, key_dim, columns, token);
      }
    }
  });
}
