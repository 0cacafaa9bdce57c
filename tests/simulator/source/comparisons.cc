// Comparisons: `setp`, which writes predicates, `set`, which writes numbers, and `testp`.
#include "statement.h"

namespace {

// A comparison is the set of these outcomes that it accepts.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

int outcomes_of(const std::string& word) {
  static const std::map<std::string, int> ordered{{"lt", kLess},
                                                  {"le", kLess | kEqual},
                                                  {"gt", kGreater},
                                                  {"ge", kGreater | kEqual},
                                                  {"lo", kLess},
                                                  {"ls", kLess | kEqual},
                                                  {"hi", kGreater},
                                                  {"hs", kGreater | kEqual},
                                                  {"eq", kEqual},
                                                  {"ne", kLess | kGreater},
                                                  {"num", kLess | kEqual | kGreater}};
  if (word == "nan") return kUnordered;
  if (word.ends_with('u')) return kUnordered | outcomes_of(word.substr(0, word.size() - 1));
  auto found = ordered.find(word);
  return found == ordered.end() ? 0 : found->second;
}

template <class Number> u64 accepts(u64 outcomes, Number a, Number b) {
  u64 outcome = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
  return (outcome & outcomes) != 0;
}

// Compares the numbers that start at bit `shift` of each lane's words.
void compare_lanes(Type type, u64 outcomes, const u64* a, const u64* b, int shift,
                   u64* __restrict result) {
  if (!type.is_float()) {
    for (int n = 0; n < 32; n++) result[n] = accepts(outcomes, type.rank(a[n]), type.rank(b[n]));
  } else if (type.kind == Kind::kF64) {
    for (int n = 0; n < 32; n++)
      result[n] = accepts(outcomes, std::bit_cast<double>(a[n]), std::bit_cast<double>(b[n]));
  } else {
    alignas(64) float x[32], y[32];
    widen_lanes(a, type.kind, shift, x);
    widen_lanes(b, type.kind, shift, y);
    for (int n = 0; n < 32; n++) result[n] = accepts(outcomes, x[n], y[n]);
  }
}

// How the result is combined with one more predicate, as in `setp.lt.and`.
enum class Join { kNone = -1, kAnd, kOr, kXor };

void join_lanes(Join join, const u64* other, bool negated, u64* __restrict result) {
  if (join == Join::kNone) return;
  for (int n = 0; n < 32; n++) {
    u64 bit = (other[n] ^ negated) & 1;
    result[n] = join == Join::kAnd  ? result[n] & bit
                : join == Join::kOr ? result[n] | bit
                                    : result[n] ^ bit;
  }
}

}  // namespace

Operation compare(const Statement& s) {
  Type type = s.types.back(), result_type = s.types[0];
  if (s.is("testp"))
    return s.has("finite") ? LANEWISE(std::isfinite(decode(a, type.kind))) : Operation();
  int outcomes = outcomes_of(s.words[1]);
  if (!outcomes) return {};
  Join join = Join(s.which({"and", "or", "xor"}));
  bool negated = join != Join::kNone && s.operands[3].negated;
  bool writes_number = s.is("set"), is_packed = type.count == 2;
  u64 truth = result_type.is_float() ? encode(1, result_type.kind) : is_packed ? 0xffff : ~0ull;
  std::vector<int> targets = s.operands[0].registers;
  // The second result is for the high halves of a packed type, and is otherwise the opposite.
  bool has_second = is_packed || targets.size() > 1;
  return [=, a = s[1], b = s[2], c = s[3]](Warp& warp, u32 lanes) {
    Lanes first, second;
    compare_lanes(type, outcomes, warp.in(a), warp.in(b), 0, first.data());
    join_lanes(join, warp.in(c), negated, first.data());
    if (has_second) {
      compare_lanes(type, is_packed ? outcomes : ~outcomes, warp.in(a), warp.in(b),
                    is_packed ? 16 : 0, second.data());
      join_lanes(join, warp.in(c), negated, second.data());
    }
    if (writes_number)
      for (int n = 0; n < 32; n++)
        first[n] = first[n] * truth | (is_packed ? second[n] * truth << 16 : 0);
    warp.set(targets[0], first.data(), lanes);
    if (targets.size() > 1) warp.set(targets[1], second.data(), lanes);
    return true;
  };
}
