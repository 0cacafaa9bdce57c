// Reads the words of a statement, and sends it to the file that implements its instruction.
#include "statement.h"

#include <cfenv>

bool Statement::is(std::string_view opcode) const { return name() == opcode; }

bool Statement::is_any(std::initializer_list<std::string_view> opcodes) const {
  return std::count(opcodes.begin(), opcodes.end(), name());
}

bool Statement::has(std::string_view word) const {
  return std::count(words.begin() + 1, words.end(), word);
}

bool Statement::has_prefix(std::string_view prefix) const {
  for (size_t n = 1; n < words.size(); n++)
    if (words[n].starts_with(prefix)) return true;
  return false;
}

int Statement::which(std::initializer_list<std::string_view> choices) const {
  for (size_t n = 0; n < choices.size(); n++)
    if (has(choices.begin()[n])) return n;
  return -1;
}

Space Statement::space() const {
  if (has_prefix("shared")) return Space::kShared;
  if (has("local")) return Space::kLocal;
  // A kernel's parameters have global addresses, and a function's have local ones.
  if (has_prefix("param")) return is("cvta") ? Space::kGlobal : Space::kGeneric;
  return has("global") || has("const") ? Space::kGlobal : Space::kGeneric;
}

int Statement::rounding() const {
  if (has("rz") || has("rzi")) return FE_TOWARDZERO;
  if (has("rm") || has("rmi")) return FE_DOWNWARD;
  if (has("rp") || has("rpi")) return FE_UPWARD;
  return FE_TONEAREST;
}

Operation operation_for(const Statement& s, int& members) {
  if (s.is_any({"fence", "membar", "prefetch", "setmaxnreg", "griddepcontrol", "nanosleep"}))
    return do_nothing;
  if (s.is_any({"mma", "wgmma", "ldmatrix", "stmatrix", "movmatrix", "bar", "barrier"}))
    members = s.has("warp") ? s[0] : s.all_ones;
  if (s.is_any({"shfl", "vote", "elect", "redux"})) members = s.operands.back().registers[0];

  if (std::optional<Operation> form = blackwell_form(s)) return *form;
  if (s.is_any({"shfl", "vote", "elect", "redux", "activemask"})) return across_lanes(s);
  if (s.is_any({"bar", "barrier"})) return block_barrier(s);
  if (s.is("mbarrier")) return memory_barrier(s);
  if (s.is("cp")) return async_copy(s);
  if (s.is("mma")) return mma(s);
  if (s.is("wgmma")) return wgmma(s);
  if (s.is_any({"ldmatrix", "stmatrix", "movmatrix"})) return move_matrices(s);
  if (s.types.empty()) return {};
  if (s.is_any({"ld", "ldu", "st"})) return load_or_store(s);
  if (s.is_any({"atom", "red"})) return atomic(s);
  if (s.is_any({"mov", "selp"})) return move(s);
  if (s.is_any({"setp", "set", "testp"})) return compare(s);
  if (s.is("cvt")) return convert(s);
  if (s.is("cvta")) return convert_address(s);
  return s.types[0].is_float() ? float_arithmetic(s) : integer_arithmetic(s);
}
