// A parsed PTX statement, and the functions that turn one into an `Operation`.
//
// They follow NVIDIA's "Parallel Thread Execution ISA". Each returns an empty operation for an
// instruction that it does not support.
#pragma once
#include <optional>
#include <string_view>

#include "numbers.h"
#include "warp.h"

struct Operand {
  std::vector<int> registers;  // There are several in {a, b}, a|b and [map, {x, y}].
  i64 offset = 0;              // As in [a + 16].
  bool negated = false;
  bool is_predicate = false;

  u64 address(const Warp& warp, int lane) const { return warp.in(registers[0])[lane] + offset; }
};

struct Statement {
  std::vector<std::string> words;  // The opcode, cut at its dots.
  std::vector<Type> types;         // Those of the words that are types.
  std::vector<Operand> operands;
  int zero, all_ones;  // Constants that any instruction can use.

  const std::string& name() const { return words[0]; }
  bool is(std::string_view opcode) const;
  bool is_any(std::initializer_list<std::string_view> opcodes) const;
  bool has(std::string_view word) const;
  bool has_prefix(std::string_view prefix) const;
  Space space() const;
  int rounding() const;  // A mode of <cfenv>.

  // Returns the index of the first of the choices that is among the words, or -1.
  int which(std::initializer_list<std::string_view> choices) const;

  // Returns the first register of operand n, or zero if there is no such operand.
  int operator[](size_t n) const { return n < operands.size() ? operands[n].registers[0] : zero; }
};

// Chooses among the functions below. It sets `members` as `Instruction` describes.
Operation operation_for(const Statement& s, int& members);

// integers.cc
Operation integer_arithmetic(const Statement& s);
Operation move(const Statement& s);
Operation convert_address(const Statement& s);
// floats.cc
Operation float_arithmetic(const Statement& s);
Operation convert(const Statement& s);
// comparisons.cc
Operation compare(const Statement& s);
// loads.cc
Operation load_or_store(const Statement& s);
Operation atomic(const Statement& s);
Operation move_matrices(const Statement& s);
// copies.cc
Operation async_copy(const Statement& s);
// synchronisation.cc
Operation memory_barrier(const Statement& s);
Operation block_barrier(const Statement& s);
Operation across_lanes(const Statement& s);
// tensor_cores.cc
Operation mma(const Statement& s);
Operation wgmma(const Statement& s);
// blackwell.cc, which returns nothing for the forms that older cards have too.
std::optional<Operation> blackwell_form(const Statement& s);

// Counts the passes that shared memory's 32 banks need for an access, if a profile is wanted.
void count_bank_passes(Warp& warp, const Operand& place, u32 lanes, u32 size);

inline bool do_nothing(Warp&, u32) { return true; }

// Makes the first operand a function of the next four, in each lane. The compiler vectorises the
// loop, so the function runs in inactive lanes too and must be safe for any words.
template <class Function> Operation in_each_lane(const Statement& s, Function function) {
  return [function, to = s[0], from = std::array{s[1], s[2], s[3], s[4]}](Warp& warp, u32 lanes) {
    const u64 *a = warp.in(from[0]), *b = warp.in(from[1]);
    const u64 *c = warp.in(from[2]), *d = warp.in(from[3]);
    Lanes result;
    for (int n = 0; n < 32; n++) result[n] = function(a[n], b[n], c[n], d[n]);
    warp.set(to, result.data(), lanes);
    return true;
  };
}

// The operation for the statement `s` whose result is an expression of its sources a, b, c and d.
#define LANEWISE(...) \
  in_each_lane(s, [=](u64 a, u64 b, u64 c, u64 d) -> u64 { return __VA_ARGS__; })
