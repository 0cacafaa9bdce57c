// Draws a token for each row of logits. It follows jaxllm/sampling/sampler.py step for step, with
// the same random numbers, so a seed gives the same tokens on both paths, up to rounding.
#pragma once

#include "threads.h"

constexpr int32_t kNoToken = -2;  // For a row whose best logit is not finite.

// A row of settings.
struct Draw {
  uint32_t position, key[2];
  float temperature, top_p, min_p;
  int32_t top_k;
};

// The Threefry-2x32 generator of Salmon et al. (2011), for the counters (0, b) of each lane.
static void threefry(uint32_t key0, uint32_t key1, Bits& a, Bits& b) {
  const uint32_t keys[] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
  const int turns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  a = Bits{} + key0, b += key1;
  UNROLL for (uint32_t round = 1; round <= 5; ++round) {
    UNROLL for (int turn : turns[(round - 1) % 2])
      a += b, b = (b << turn | b >> (32 - turn)) ^ a;
    a += keys[round % 3], b += keys[(round + 1) % 3] + round;
  }
}

// Returns the index whose weight wins the Gumbel-max trick, with the noise from `skipped` on.
// Maximising log(weight) - log(-log(u)) is maximising weight / -log(u).
static int64_t choose(const Draw& draw, const float* weights, int64_t count, uint32_t skipped) {
  Bits key0, key1 = Bits{} + draw.position, a, b;
  threefry(draw.key[0], draw.key[1], key0, key1);
  int64_t winner = 0;
  float best = 0;
  for (int64_t at = 0; at < count; at += kLanes) {
    b = (Bits)lane_numbers(kEachLane) + uint32_t(skipped + at);
    threefry(key0[0], key1[0], a, b);
    const Floats uniform = max((Floats)((a ^ b) >> 9 | 0x3f800000) - 1, splat(0x1p-126f));
    for (int64_t i = at; i < min(count, at + kLanes); ++i) {
      if (weights[i] <= best * (1 - uniform[i - at])) continue;  // -log(u) is at least 1 - u.
      const float score = weights[i] / -__builtin_logf(uniform[i - at]);
      if (score > best) best = score, winner = i;
    }
  }
  return winner;
}

// Maps floats to integers in the same order.
INLINE uint32_t rank_of(float x) {
  const uint32_t bits = load<uint32_t>(&x);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Returns the largest logit t for which the weights of the logits >= t sum to `target`, or the
// smallest with any weight. Without weights, each counts as one. It is a radix search: each round
// finds eleven more bits of t, and keeps the candidates that have them.
static float threshold(const float* logits, const float* weights, int64_t count, double target,
                       int32_t* candidates) {
  constexpr int kBins = 2048;
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) candidates[kept] = i, kept += !weights || weights[i] > 0;
  const int shifts[] = {21, 10, 0};
  for (int shift : shifts) {
    const auto bin_of = [&](int64_t i) {
      return rank_of(logits[candidates[i]]) >> shift & (kBins - 1);
    };
    double masses[kBins] = {};
    for (int64_t i = 0; i < kept; ++i) masses[bin_of(i)] += weights ? weights[candidates[i]] : 1;
    uint32_t lowest = 0, bin = kBins - 1;
    while (!masses[lowest]) ++lowest;
    for (; bin > lowest && (!masses[bin] || masses[bin] < target); --bin) target -= masses[bin];
    const int64_t before = kept;
    kept = 0;
    for (int64_t i = 0; i < before; ++i) {
      const bool stays = bin_of(i) == bin;
      candidates[kept] = candidates[i], kept += stays;
    }
  }
  return logits[candidates[0]];
}

// Returns the token, and sets the lowest logit that was kept. `memory` is for three rows.
static int32_t draw_token(const float* logits, int64_t vocab, const Draw& draw, float& floor,
                          float* memory, int64_t width) {
  const auto logits_at = [&](int64_t at) {
    return load_part<Floats>(logits + at, 4 * (vocab - at), splat(-kInfinity));
  };
  Floats peaks = splat(-kInfinity), faults{};
  for (int64_t at = 0; at < vocab; at += kLanes) {
    const Floats x = logits_at(at);
    peaks = max(peaks, x), faults = (Floats)((Ints)faults | (x != x));
  }
  const float peak = max_lanes(peaks) + sum_lanes(faults);  // A fault's lane is a NaN.
  floor = -kInfinity;
  if (!__builtin_isfinite(peak)) return kNoToken;
  if (draw.temperature == 0) {
    int32_t token = 0;
    while (logits[token] != peak) ++token;
    return token;
  }

  const int64_t blocks = ceil_div(vocab, width), padded = round_up(blocks * width, kLanes);
  float *weights = memory, *masses = memory + padded;
  auto* candidates = reinterpret_cast<int32_t*>(masses + blocks);
  const float sharpness = 1 / draw.temperature;
  // Weighs the tokens that are kept, and returns their total.
  const auto weigh = [&] {
    floor = min(floor, peak);
    const float lowest = floor;
    double total = 0;
    memset(weights + vocab, 0, 4 * (padded - vocab));
    for (int64_t at = 0; at < vocab; at += kLanes) {
      const Floats x = logits_at(at),
                   weight = x == peak ? splat(1) : exp_negative((x - peak) * sharpness);
      store(weights + at, x >= lowest ? weight : Floats{});
    }
    for (int64_t block = 0; block < blocks; ++block) {
      Floats sums{};
      for (int64_t at = 0; at < width; at += kLanes)
        sums += widen(weights + block * width + at, width - at);
      total += masses[block] = sum_lanes(sums);
    }
    return total;
  };
  if (draw.min_p > 0) floor = peak + __builtin_logf(draw.min_p) / sharpness;
  if (draw.top_k > 0) floor = max(floor, threshold(logits, nullptr, vocab, draw.top_k, candidates));
  const double total = weigh();
  if (draw.top_p < 1) {
    floor = max(floor, threshold(logits, weights, vocab, draw.top_p * total, candidates));
    weigh();
  }
  const int64_t block = choose(draw, masses, blocks, width);
  return block * width + choose(draw, weights + block * width, width, 0);
}

// Takes logits [rows, vocabulary], a Draw for each row [rows, 7], and how many rows are real.
// Gives the tokens [rows] and the lowest logits kept [rows]. Both are zero for the other rows.
static Error sample(const Call& call) {
  REQUIRE(call.has(3, 2));
  const Array &logits = call.input(0), &draws = call.input(1), &count = call.input(2),
              &tokens = call.output(0), &floors = call.output(1);
  REQUIRE(logits.is(F32, kAny, kAny) && logits.dims[1] > 0 && count.is(S32, 1));
  const int64_t size = logits.dims[0], vocab = logits.dims[1], rows = *count.as<int32_t>();
  REQUIRE(draws.is(S32, size, sizeof(Draw) / 4) && tokens.is(S32, size) && floors.is(F32, size));
  REQUIRE(0 <= rows && rows <= size);
  for (int64_t row = 0; row < rows; ++row) REQUIRE(draws.as<Draw>()[row].temperature >= 0);
  memset(tokens.data, 0, 4 * size), memset(floors.data, 0, 4 * size);
  int64_t width = 1;
  while (width * width < vocab) width *= 2;
  const Error error =
      parallel_for(call, rows, 16 * rows * vocab, [&](int64_t from, int64_t to) -> Error {
        float* memory = thread_scratch.floats(2 * (vocab + width + kLanes));
        if (!memory) return kOutOfMemory;
        for (int64_t row = from; row < to; ++row)
          tokens.as<int32_t>()[row] =
              draw_token(logits.as<float>() + row * vocab, vocab, draws.as<Draw>()[row],
                         floors.as<float>()[row], memory, width);
        return nullptr;
      });
  dismiss_helpers(call);
  return error;
}
