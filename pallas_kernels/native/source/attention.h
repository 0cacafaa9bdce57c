// Attention over the paged KV cache.
//
// A task takes a tile of neighbouring tokens and one key-value head, and walks the context in
// blocks with a running softmax. Tokens that have the same pages in a block read it together: those
// of one prompt do, and so do requests behind one prefix. Blocks start at fixed positions, and one
// that a token cannot see changes none of its bits.
//
// Where the processor multiplies pairs of bfloat16 values, such a cache is multiplied as it is. The
// queries and the softmax's weights are then rounded to bfloat16, as they are on a card. An 8-bit
// cache is always widened to float32, a block at a time.
#pragma once

#include "cache.h"
#include "panels.h"

constexpr int64_t kBlock = 64;         // Positions.
constexpr int64_t kTileQueries = 192;  // A tile's tokens times the query heads of its group.
constexpr float kMasked = -1e30f;      // A running maximum starts here: -inf would give inf - inf.

struct Attention {
  Cache cache;
  const float* q;  // [tokens, kv_heads, group, head_dim]
  float* out;      // [tokens, kv_heads, group, value_dim]
  const int32_t *tables, *row, *low, *high;  // A token sees the positions [low, high) of its row.
  int64_t columns, group;
  float scale, soft_cap;
  bool in_pairs;       // Of bfloat16 values.
  const float* sinks;  // [kv_heads, group], or null.
  bool apart;          // Sequences never read pages together.
  // [kv_heads, group, 2 * (reach + kBlock) + 1], by a key's position less the query's, or null.
  const float* bias;
  const int32_t* position;
  int64_t reach;

  // A query's state is its weighted sum of values, padded to whole panels, then these two.
  int64_t width() const { return round_up(cache.dim, kPanel); }
  int64_t state_size() const { return width() + kLanes; }
  enum { kPeak, kTotal };

  int64_t first_query(int64_t token, int64_t head) const {
    return (token * cache.heads + head) * group;
  }

  const int32_t* table(int64_t token) const { return tables + row[token] * columns; }
};

// Tokens [first, last), which read the positions [low, high) of one block through `table`.
struct Segment {
  int64_t first, last, low, high;
  const int32_t* table;
  int64_t head;

  int64_t block() const { return low / kBlock * kBlock; }
};

// Finds the first segment in this block among tokens [first, last). It is empty if there is none.
static Segment find_segment(const Attention& a, int64_t block, int64_t first, int64_t last) {
  const auto sees = [&](int64_t t) { return a.low[t] < block + kBlock && block < a.high[t]; };
  while (first < last && !sees(first)) ++first;
  Segment s{first, first, block + kBlock, block, first < last ? a.table(first) : nullptr};
  for (; s.last < last && sees(s.last); ++s.last) {
    const int64_t high = min<int64_t>(a.high[s.last], block + kBlock);
    if (const int32_t* table = a.table(s.last); table != s.table) {
      const int64_t from = block / a.cache.page_size, to = ceil_div(high, a.cache.page_size);
      if (a.apart || memcmp(table + from, s.table + from, 4 * (to - from))) break;
    }
    s.low = min(s.low, max<int64_t>(a.low[s.last], block)), s.high = max(s.high, high);
  }
  return s;
}

// What one thread works in.
struct Workspace {
  float *queries, *states, *scores;  // Each has a row for each query of the tile.
  Floats *keys, *values;             // One block, as panels.
};

// Points at the key of each position of a segment's block. Positions outside the segment may hold
// anything, so they point at its nearest one, and are masked later.
static Error locate(const Attention& a, const Segment& s, int64_t head, const char** keys) {
  const Cache& cache = a.cache;
  int64_t i = 0;
  for (int64_t at = s.low, column = at / cache.page_size; at < s.high; ++column) {
    const int64_t page = s.table[column], end = min(s.high, (column + 1) * cache.page_size);
    REQUIRE(0 <= page && page < cache.pages);
    const char* key = cache.key(page, head, at - column * cache.page_size);
    while (i < at - s.block()) keys[i++] = key;
    for (; at < end; ++at, key += cache.dim * cache.value_bytes) keys[i++] = key;
  }
  for (; i < kBlock; ++i) keys[i] = keys[i - 1];
  return nullptr;
}

// Turns one query's scores for a block into weights, and brings its state to their scale.
// It sees the block's positions [low, high). Its other scores may hold anything.
// In pairs, a word holds the weights of two positions that are kLanes apart.
template <class Math>
INLINE void softmax(const Attention& a, float* scores, int low, int high, float* state) {
  constexpr int kVectors = kBlock / kLanes;
  if (a.soft_cap)
    for (float* at = scores; at < scores + kBlock; at += kLanes)
      store(at, tanh_lanes(load<Floats>(at) / a.soft_cap) * a.soft_cap);
  for (int i = 0; (low > 0 || high < kBlock) && i < kBlock; i += kLanes) {
    const Ints position = lane_numbers(kEachLane) + i;
    store(scores + i,
          (position >= low) & (position < high) ? load<Floats>(scores + i) : splat(-kInfinity));
  }
  const float earlier = state[a.width() + a.kPeak];
  Floats peaks = splat(earlier), totals{};
  UNROLL for (int i = 0; i < kVectors; ++i)
    peaks = max(peaks, load<Floats>(scores + i * kLanes));
  const float peak = max_lanes(peaks);
  UNROLL for (float* at = scores; at < scores + kBlock; at += kPanel) {
    const Floats left = exp_negative(load<Floats>(at) - peak);
    const Floats right = exp_negative(load<Floats>(at + kLanes) - peak);
    totals += left + right;
    if (Math::kPerWord == 1) store(at, left), store(at + kLanes, right);
    else
      store(scores + (at - scores) / 2,
            ((Bits)left + 0x8000) >> 16 | ((Bits)right + 0x8000) & 0xffff0000);
  }
  if (peak != earlier) {
    const Floats decay = exp_negative(splat(earlier - peak));
    for (int64_t at = 0; at < a.state_size(); at += kLanes)
      store(state + at, load<Floats>(state + at) * decay);
    state[a.width() + a.kPeak] = peak;
  }
  state[a.width() + a.kTotal] += sum_lanes(totals);
}

// Adds to the scores of a segment's queries their heads' biases for its block.
static void add_bias(const Attention& a, const Segment& s, float* scores) {
  const int64_t middle = a.reach + kBlock, size = 2 * middle + 1;
  for (int64_t token = s.first; token < s.last; ++token) {
    const int64_t distance = min(max(s.block() - a.position[token], -middle), a.reach);
    for (int64_t member = 0; member < a.group; ++member) {
      const float* bias = a.bias + (s.head * a.group + member) * size + middle + distance;
      for (int i = 0; i < kBlock; i += kLanes, scores += kLanes)
        store(scores, load<Floats>(scores) + load<Floats>(bias + i));
    }
  }
}

// The words [first, last) of a query's weights for a block, which hold all that may not be zero.
struct Words {
  int64_t first, last;
};

// Copies a block to panels: its keys below position `high`, and the values that `words` weigh.
// Meanwhile it asks for the values of the `next` block.
template <class Math, class T>
static void gather(const Attention& a, const T* const* keys, const T* const* next, int64_t high,
                   Words words, const Workspace& w) {
  const int64_t dim = a.cache.dim, to_value = a.cache.key_to_value();
  // Memory is quickest when it is asked for much at once, and from several pages in turn. These are
  // real reads, because a processor drops such a burst of prefetches.
  const auto touch = [](const T* at) { (void)*reinterpret_cast<const volatile char*>(at); };
  for (int64_t offset = 0; offset < 16; ++offset)
    for (int64_t i = 0; i < dim; i += kCacheLine / sizeof(T))
      for (int64_t at = offset; at < high; at += 16)
        touch(keys[at] + i), touch(keys[at] + to_value + i);
  for (int64_t at = 0; at < high; at += kPanel)
    pack_panel<Math>(keys + at, 0, dim, w.keys + at / kLanes * a.width());
  for (int64_t i = 0; i < a.cache.value_dim; i += kPanel) {
    Floats* panel = w.values + 2 * i / kPanel * kBlock;
    const auto copy = [=](int64_t count) __attribute__((always_inline)) {
      for (int64_t word = words.first; word < words.last; ++word) {
        for (int64_t at = word * Math::kPerWord; at < (word + 1) * Math::kPerWord; ++at)
          for (int64_t line = 0; line < kPanel; line += kCacheLine / sizeof(T))
            prefetch_far(reinterpret_cast<uintptr_t>(next[at] + to_value + i) + line * sizeof(T));
        if constexpr (Math::kPerWord == 1) {
          const T* values = keys[word] + to_value + i;
          panel[2 * word] = widen(values, count);
          panel[2 * word + 1] = count > kLanes ? widen(values + kLanes, count - kLanes) : Floats{};
        } else {
          const T* const* pair = keys + word / kLanes * kLanes + word;
          const Shorts left = load_part<Shorts>(pair[0] + to_value + i, 2 * count);
          const Shorts right = load_part<Shorts>(pair[kLanes] + to_value + i, 2 * count);
          panel[2 * word] = Pair<0>::of(left, right),
                    panel[2 * word + 1] = Pair<1>::of(left, right);
        }
      }
    };
    a.cache.value_dim - i >= kPanel ? copy(kPanel) : copy(a.cache.value_dim - i);
  }
}

// Adds a segment's block to the states of its tokens. `first` is the tile's first token.
// `located` points at its keys, and `next` at those of the segment that follows.
template <class Math, class T>
static void attend_segment(const Attention& a, const Segment& s, const char* const* located,
                           const char* const* next, int64_t first, const Workspace& w) {
  const int64_t block = s.block(), low = s.low - block, high = s.high - block, dim = a.cache.dim;
  const Words words = Math::kPerWord == 1
                          ? Words{low, high}
                          : Words{low / kPanel * kLanes, ceil_div(high, kPanel) * kLanes};
  gather<Math>(a, reinterpret_cast<const T* const*>(located),
               reinterpret_cast<const T* const*>(next), high, words, w);
  const int64_t skipped = (s.first - first) * a.group, queries = (s.last - s.first) * a.group;
  float* states = w.states + skipped * a.state_size();
  // A few queries wait for memory, so each of their products asks for a quarter of the next keys.
  int quarter = 0;
  const auto multiply = [&](const PanelProduct& product) {
    Upcoming upcoming{reinterpret_cast<uintptr_t>(next[min(quarter++, 3) * kBlock / 4]),
                      queries <= kRows ? kCacheLine : 0};
    multiply_panel<Math>(queries, product, upcoming);
  };
  for (int64_t at = 0; at < high; at += kPanel) {
    const Floats* keys = w.keys + at / kLanes * a.width();
    multiply({w.queries + skipped * a.width(), a.width(), keys, ceil_div(dim, Math::kPerWord),
              w.scores + at, kBlock, false});
  }
  if (a.bias) add_bias(a, s, w.scores);
  for (int64_t token = s.first, query = 0; token < s.last; ++token)
    for (int64_t member = 0; member < a.group; ++member, ++query)
      softmax<Math>(a, w.scores + query * kBlock, a.low[token] - block, a.high[token] - block,
                    states + query * a.state_size());
  for (int64_t i = 0; i < a.cache.value_dim; i += kPanel) {
    const Floats* values = w.values + 2 * (i / kPanel * kBlock + words.first);
    multiply({w.scores + words.first, kBlock, values, words.last - words.first, states + i,
              a.state_size(), true});
  }
}

using AttendSegment = decltype(&attend_segment<FloatMath, float>);

static AttendSegment choose_arithmetic(const Attention& a, bool float16, bool e5m2) {
  if constexpr (kHasBfloatPairs)
    if (a.in_pairs) return attend_segment<BfloatMath, Bfloat16>;
  if (a.cache.value_bytes == 4) return attend_segment<FloatMath, float>;
  if (a.cache.value_bytes == 1)
    return e5m2 ? attend_segment<FloatMath, Float8E5M2> : attend_segment<FloatMath, Float8E4M3>;
  return float16 ? attend_segment<FloatMath, Float16> : attend_segment<FloatMath, Bfloat16>;
}

// Computes the states of tokens [first, last) over one of `parts` shares of their contexts.
static Error attend_tile(const Attention& a, AttendSegment add_segment, int64_t first, int64_t last,
                         int64_t head, int64_t part, int64_t parts, const Workspace& w) {
  const int64_t dim = a.cache.dim;
  int64_t begin = INT64_MAX, end = 0;
  float* query = w.queries;
  for (int64_t token = first; token < last; ++token) {
    const float* q = a.q + a.first_query(token, head) * dim;
    for (int64_t member = 0; member < a.group; ++member, q += dim, query += a.width()) {
      for (int64_t i = 0; i < dim; i += kLanes) store(query + i, widen(q + i, dim - i) * a.scale);
      if (a.in_pairs) to_bfloat16(query, dim, query);
    }
    begin = min(begin, a.low[token] / kBlock), end = max(end, ceil_div(a.high[token], kBlock));
  }
  for (int64_t query = 0; query < (last - first) * a.group; ++query) {
    memset(w.states + query * a.state_size(), 0, 4 * a.state_size());
    w.states[query * a.state_size() + a.width() + a.kPeak] = kMasked;
  }
  const int64_t share = ceil_div(end - begin, parts);
  begin += part * share, end = min(end, begin + share);
  // Each segment waits until the next is located, so that it can ask for that one's memory.
  const char* keys[2][kBlock];
  Segment waiting{};
  int turn = 0;
  for (int64_t block = begin * kBlock; block < end * kBlock; block += kBlock) {
    for (Segment s = find_segment(a, block, first, last); s.first < last;
         s = find_segment(a, block, s.last, last)) {
      s.head = head;
      if (Error error = locate(a, s, head, keys[turn])) return error;
      if (waiting.table) add_segment(a, waiting, keys[!turn], keys[turn], first, w);
      waiting = s, turn = !turn;
    }
  }
  if (waiting.table) add_segment(a, waiting, keys[!turn], keys[!turn], first, w);
  return nullptr;
}

// Writes the results of tokens [first, last) from their `parts` sets of states, `stride` apart.
static void finish(const Attention& a, int64_t first, int64_t last, int64_t head,
                   const float* states, int64_t parts, int64_t stride) {
  const int64_t dim = a.cache.value_dim;
  for (int64_t query = 0; query < (last - first) * a.group; ++query, states += a.state_size()) {
    float* out = a.out + (a.first_query(first + query / a.group, head) + query % a.group) * dim;
    float peak = kMasked;
    for (int64_t part = 0; part < parts; ++part)
      peak = max(peak, states[part * stride + a.width() + a.kPeak]);
    // The sink and the context are weighed against the larger of the two, so neither overflows.
    const float lead = a.sinks ? a.sinks[head * a.group + query % a.group] - peak : 0;
    const Floats sink = exp_negative(splat(min(lead, 0.f)));
    const Floats context = exp_negative(splat(min(-lead, 0.f)));
    for (int64_t i = 0; i < dim; i += kLanes) {
      Floats sums{}, total{};
      for (const float* state = states; state < states + parts * stride; state += stride) {
        const Floats share =
            parts > 1 ? exp_negative(splat(state[a.width() + a.kPeak] - peak)) : splat(1);
        sums += share * load<Floats>(state + i), total += share * state[a.width() + a.kTotal];
      }
      if (a.sinks) sums *= context, total = total * context + sink;
      store_part(out + i, 4 * (dim - i), sums / total);
    }
  }
}

// Takes q, the cache, the block tables, the row, low and high of each token [3, tokens], and
// optionally the sinks [kv_heads, group]. With `bias_reach`, the tokens' positions are a fourth
// list, and the bias is the last input.
// Padding tokens come last, and have a high of zero. Their results are left as they were found.
static Error attend(const Call& call) {
  const int64_t reach = call.attribute("bias_reach"), has_bias = reach > 0;
  const bool has_sinks = call.has(5 + has_bias, 1);
  REQUIRE(has_sinks || call.has(4 + has_bias, 1));
  const Array &q = call.input(0), &tables = call.input(2), &work = call.input(3),
              &out = call.output(0);
  REQUIRE(q.is(F32, kAny, kAny, kAny, kAny));
  REQUIRE(tables.is(S32, kAny, kAny) && q.dims[2] > 0);
  REQUIRE(work.is(S32, (3 + has_bias) * q.dims[0]));
  const int32_t* lists = work.as<int32_t>();
  Attention a{{},
              q.as<float>(),
              out.as<float>(),
              tables.as<int32_t>(),
              lists,
              lists + q.dims[0],
              lists + 2 * q.dims[0],
              tables.dims[1],
              q.dims[2],
              float(call.attribute("scale")),
              float(call.attribute("soft_cap"))};
  REQUIRE(a.cache.read(call.input(1), q.dims[1], q.dims[3], call.attribute("latent_dim")));
  REQUIRE(out.is(F32, q.dims[0], q.dims[1], q.dims[2], a.cache.value_dim));
  REQUIRE(!has_sinks || call.input(4).is(F32, q.dims[1], q.dims[2]));
  a.sinks = has_sinks ? call.input(4).as<float>() : nullptr;
  if (has_bias) {
    const Array& bias = call.input(4 + has_sinks);
    REQUIRE(bias.is(F32, q.dims[1], q.dims[2], 2 * (reach + kBlock) + 1) && !a.soft_cap);
    a.bias = bias.as<float>(), a.position = lists + 3 * q.dims[0], a.reach = reach;
  }
  a.apart = call.attribute("apart");
  const bool float16 = call.attribute("float16");
  a.in_pairs = kHasBfloatPairs && a.cache.value_bytes == 2 && !float16;
  const AttendSegment add_segment = choose_arithmetic(a, float16, call.attribute("e5m2"));
  int64_t tokens = 0, positions = 0;
  for (; tokens < q.dims[0] && a.high[tokens]; ++tokens) {
    REQUIRE(0 <= a.row[tokens] && a.row[tokens] < tables.dims[0]);
    REQUIRE(0 <= a.low[tokens] && a.low[tokens] < a.high[tokens]);
    REQUIRE(a.high[tokens] <= a.columns * a.cache.page_size);
    positions += a.high[tokens] - a.low[tokens];
  }
  if (!tokens) return nullptr;

  // Tiles are as large as leaves each thread a few tasks. If that is too few, contexts are split.
  const int64_t heads = a.cache.heads, wanted = 4 * thread_count(call);
  const int64_t largest = max<int64_t>(kTileQueries / a.group, 1);
  const int64_t tile = ceil_div(tokens, max(ceil_div(tokens, largest), ceil_div(wanted, heads)));
  const int64_t tasks = ceil_div(tokens, tile) * heads, queries = tile * a.group;
  const int64_t most_parts =
      call.attribute("fixed_order") ? 1 : ceil_div(positions / tokens, 2 * kBlock);
  const int64_t parts = min(ceil_div(wanted, tasks), most_parts), stride = queries * a.state_size();
  Scratch shared;
  float* partial = shared.floats(parts > 1 ? tasks * parts * stride : 0);
  if (!partial) return kOutOfMemory;

  const int64_t cost = 2 * positions * heads * (a.group + 8) * a.cache.dim;
  const Error error =
      parallel_for(call, tasks * parts, cost, [&](int64_t from, int64_t to) -> Error {
        const int64_t panels = kBlock * a.width();
        float* memory = thread_scratch.floats(2 * panels + stride + queries * (kBlock + a.width()));
        if (!memory) return kOutOfMemory;
        Workspace w;
        w.keys = reinterpret_cast<Floats*>(memory);
        w.values = reinterpret_cast<Floats*>(memory + panels);
        w.states = memory + 2 * panels;
        w.scores = w.states + stride;
        w.queries = w.scores + queries * kBlock;
        for (int64_t item = from; item < to; ++item) {
          const int64_t task = item / parts, head = task % heads;
          const int64_t first = task / heads * tile, last = min(first + tile, tokens);
          if (parts > 1) w.states = partial + item * stride;
          if (Error error = attend_tile(a, add_segment, first, last, head, item % parts, parts, w))
            return error;
          if (parts == 1) finish(a, first, last, head, w.states, 1, stride);
        }
        return nullptr;
      });
  for (int64_t task = 0; !error && parts > 1 && task < tasks; ++task) {
    const int64_t first = task / heads * tile;
    finish(a, first, min(first + tile, tokens), task % heads, partial + task * parts * stride,
           parts, stride);
  }
  return error;
}
