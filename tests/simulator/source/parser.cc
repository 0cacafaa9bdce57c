// Reads PTX text into kernels. An instruction that is not supported faults only when it runs.
#include <unordered_map>

#include "statement.h"

namespace {

// Cuts PTX into words and single marks, and skips its comments.
class Tokens {
 public:
  explicit Tokens(const char* text) : rest_(text) { advance(); }

  // Returns the current token, which is empty at the end of the text.
  std::string_view peek() const { return token_; }

  void advance() {
    skip_blanks();
    const char* start = rest_;
    while (isalnum(*rest_) || (*rest_ && strchr("_$%.", *rest_)) || starts_with("::"))
      rest_ += *rest_ == ':' ? 2 : 1;
    if (*start == '"') rest_ = strchr(start + 1, '"') + 1;
    if (rest_ == start && *rest_) rest_++;
    token_ = {start, rest_};
  }

  std::string pop() {
    if (token_.empty()) fault("PTX: the text ends too soon");
    std::string old(token_);
    advance();
    return old;
  }

  // Passes the current token if it is `word`, and returns whether it was.
  bool take(std::string_view word) {
    if (token_ != word) return false;
    advance();
    return true;
  }

  void expect(const char* word) {
    if (!take(word)) fault("PTX: expected %s at %.80s", word, token_.data());
  }

  void skip_line() {
    rest_ += strcspn(rest_, "\n");
    advance();
  }

  void skip_to_semicolon() {
    while (token_ != ";") pop();
  }

  // Skips a declaration, or a definition with its braces.
  void skip_definition() {
    for (int depth = 0; !token_.empty();) {
      std::string word = pop();
      depth += (word == "{") - (word == "}");
      if (!depth && (word == ";" || word == "}")) return;
    }
  }

 private:
  bool starts_with(const char* two) const { return rest_[0] == two[0] && rest_[1] == two[1]; }

  void skip_blanks() {
    while (true) {
      if (isspace(*rest_)) rest_++;
      else if (starts_with("//")) rest_ += strcspn(rest_, "\n");
      else if (starts_with("/*")) rest_ = strstr(rest_, "*/") + 2;
      else return;
    }
  }

  const char* rest_;
  std::string_view token_;
};

// Returns the type that a word names. Its kind is kNone if the word is not a type.
Type type_of(std::string_view word) {
  static const std::pair<std::string_view, Type> named[] = {
      {"pred", {Kind::kPredicate, 1}}, {"f32", {Kind::kF32, 32}},   {"f64", {Kind::kF64, 64}},
      {"f16", {Kind::kF16, 16}},       {"bf16", {Kind::kBF16, 16}}, {"tf32", {Kind::kTF32, 32}},
      {"e4m3", {Kind::kE4M3, 8}},      {"e5m2", {Kind::kE5M2, 8}}};
  int count = word.size() > 2 && word.ends_with("x2") ? 2 : 1;
  if (count == 2) word.remove_suffix(2);
  for (auto& [name, type] : named)
    if (name == word) return {type.kind, type.bits, count};
  if (word.size() < 2 || !isdigit(word[1])) return {};
  Kind kind = word[0] == 'b'   ? Kind::kBits
              : word[0] == 'u' ? Kind::kUnsigned
              : word[0] == 's' ? Kind::kSigned
                               : Kind::kNone;
  return {kind, atoi(&word[1]), count};
}

struct Variable {
  std::string name;
  Type type;
  u64 size = 0, alignment = 1;

  // Puts the variable after the others in a space that ends at `end`, and returns its address.
  u32 place(u32& end) const {
    u32 start = (end + alignment - 1) / alignment * alignment;
    end = start + size;
    return start;
  }
};

Variable read_variable(Tokens& tokens) {
  Variable variable;
  bool is_pointer = false;  // A pointer's alignment is that of what it points to.
  while (tokens.peek().starts_with('.')) {
    std::string word = tokens.pop();
    is_pointer |= word.starts_with(".ptr");
    if (word.ends_with(".align")) {
      u64 alignment = stoul(tokens.pop());
      if (!is_pointer) variable.alignment = alignment;
    } else if (Type type = type_of(word.substr(1)); type.kind != Kind::kNone) {
      variable.type = type;
    }
  }
  variable.name = tokens.pop();
  variable.size = variable.type.bits / 8;
  variable.alignment = std::max(variable.alignment, variable.size);
  while (tokens.take("[")) {
    variable.size *= tokens.peek() == "]" ? 0 : stoul(tokens.pop());
    tokens.expect("]");
  }
  return variable;
}

u64 read_number(Tokens& tokens, Type type) {
  bool is_negative = tokens.take("-");
  std::string word = tokens.pop();
  bool is_bits_of_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
  if (is_bits_of_float) return stoull(word.substr(2), nullptr, 16);
  if (word.find('.') != word.npos) return encode(is_negative ? -stod(word) : stod(word), type.kind);
  u64 value =
      word.starts_with("0b") ? stoull(word.substr(2), nullptr, 2) : stoull(word, nullptr, 0);
  return is_negative ? -value : value;
}

void read_global(Tokens& tokens, Module& module) {
  Variable variable = read_variable(tokens);
  u8* data = static_cast<u8*>(aligned_alloc(256, variable.size / 256 * 256 + 256));
  memset(data, 0, variable.size);
  if (tokens.take("=")) {
    for (u8* next = data; tokens.peek() != ";";) {
      if (tokens.take("{") || tokens.take("}") || tokens.take(",")) continue;
      u64 value = read_number(tokens, variable.type);
      memcpy(next, &value, variable.type.bits / 8);
      next += variable.type.bits / 8;
    }
  }
  add_extent({u64(data), variable.size});
  module.globals[variable.name] = {u64(data), variable.size};
}

// Holds what a module declares beside its kernels and its global variables.
struct Declarations {
  std::vector<Variable> shared;
  std::unordered_map<std::string, Tokens> functions;  // Each starts just after its `.func`.
};

// Returns the names in a list such as (.param .b32 a, .param .b64 b) or (a, b), if one follows.
std::vector<std::string> read_names(Tokens& tokens) {
  std::vector<std::string> names;
  if (!tokens.take("(")) return names;
  while (!tokens.take(")")) {
    names.push_back(read_variable(tokens).name);
    tokens.take(",");
  }
  return names;
}

// Notes where a function is defined, and passes it. One that is only declared is left out.
void note_function(Tokens& tokens, Declarations& declarations) {
  Tokens start = tokens;
  read_names(tokens);
  std::string name = tokens.pop();
  while (tokens.peek() != "{" && tokens.peek() != ";") tokens.pop();
  if (tokens.peek() == "{") declarations.functions.emplace(name, start);
  tokens.skip_definition();
}

// Reads one `.entry`, from after its name to its closing brace. A function is written out at each
// call, so none may call itself.
class KernelParser {
 public:
  KernelParser(Tokens tokens, const Module& module, const Declarations& declarations,
               Kernel& kernel)
      : tokens_(tokens), module_(module), declarations_(declarations), kernel_(kernel) {}

  void read() {
    kernel_.constants.resize(1);  // This is kDynamicShared.
    add_extent({u64(kernel_.arguments), sizeof kernel_.arguments});
    read_header();
    while (scope_ >= 0) read_line();
    kernel_.code.emplace_back().exits = true;
    kernel_.listings.push_back({"ret", "ret"});
    Variable dynamic{.alignment = dynamic_alignment_};
    kernel_.constants[~kDynamicShared].fill(dynamic.place(kernel_.shared_end));
    kernel_.local_bytes = (kernel_.local_bytes + 15) / 16 * 16;
    for (auto [index, scope, label] : branches_) {
      while (scope && !scopes_[scope].labels.count(label)) scope = scopes_[scope].parent;
      kernel_.code[index].target = scopes_[scope].labels.at(label);
    }
  }

 private:
  // What is declared between a pair of braces.
  struct Scope {
    int parent;
    std::unordered_map<std::string, int> operands, labels;
  };
  struct Branch {
    size_t index;
    int scope;
    std::string label;
  };

  // This constant holds where dynamic shared memory starts, which is known only at the end.
  static constexpr int kDynamicShared = ~0;
  static constexpr const char* kReturn = "(return)";  // The label of a function's end.

  int constant(u64 value) {
    auto [found, is_new] = constants_.try_emplace(value, ~int(kernel_.constants.size()));
    if (is_new) kernel_.constants.emplace_back().fill(value);
    return found->second;
  }

  void declare(const Variable& variable, u64 address) {
    scopes_[scope_].operands[variable.name] = constant(address);
  }

  void read_header() {
    u32 end = 0;
    tokens_.expect("(");
    while (!tokens_.take(")")) {
      Variable parameter = read_variable(tokens_);
      u32 offset = parameter.place(end);
      if (end > sizeof kernel_.arguments) fault("%s has too many parameters", kernel_.name.c_str());
      kernel_.parameters.push_back({offset, u32(parameter.size)});
      declare(parameter, u64(kernel_.arguments) + offset);
      tokens_.take(",");
    }
    while (!tokens_.take("{")) {
      std::string word = tokens_.pop();
      if (word != ".reqntid" && word != ".maxntid") continue;
      kernel_.most_threads = stoul(tokens_.pop());
      while (tokens_.take(",")) kernel_.most_threads *= stoul(tokens_.pop());
    }
  }

  void read_line() {
    if (tokens_.take("{")) {
      scopes_.push_back({scope_});
      scope_ = scopes_.size() - 1;
    } else if (tokens_.take("}")) {
      scope_ = scopes_[scope_].parent;
    } else if (tokens_.peek() == ".loc") {
      tokens_.skip_line();
    } else if (tokens_.take(".pragma")) {
      tokens_.skip_to_semicolon();
    } else if (tokens_.take(".param")) {  // Each thread has its own arguments for a call.
      Variable variable = read_variable(tokens_);
      declare(variable, u64(Space::kLocal) << kSpaceShift | variable.place(kernel_.local_bytes));
    } else if (tokens_.take(".shared")) {
      Variable variable = read_variable(tokens_);
      declare(variable, variable.place(kernel_.shared_end));
    } else if (tokens_.take(".local")) {
      Variable variable = read_variable(tokens_);
      declare(variable, variable.place(kernel_.local_bytes));
    } else if (tokens_.peek().starts_with(".reg")) {
      read_registers();
    } else if (!tokens_.take(";")) {
      read_instruction();
    }
  }

  // The registers of a range such as %r<9> are made when they are first used.
  void read_registers() {
    while (tokens_.peek().starts_with('.')) tokens_.advance();
    do {
      std::string name = tokens_.pop();
      if (tokens_.take("<")) {
        tokens_.advance();
        tokens_.expect(">");
      } else {
        scopes_[scope_].operands[name] = kernel_.registers++;
      }
    } while (tokens_.take(","));
  }

  // Returns the register or constant that a name stands for.
  int resolve(const std::string& name) {
    for (int scope = scope_; scope >= 0; scope = scopes_[scope].parent) {
      auto found = scopes_[scope].operands.find(name);
      if (found != scopes_[scope].operands.end()) return found->second;
    }
    if (module_.globals.count(name)) return constant(module_.globals.at(name).address);
    auto& outermost = scopes_[0].operands;
    for (const Variable& variable : declarations_.shared) {
      if (variable.name != name) continue;
      if (outermost.count(name)) return outermost[name];
      if (variable.size) return outermost[name] = constant(variable.place(kernel_.shared_end));
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
      return kDynamicShared;
    }
    if (name == "WARP_SZ") return constant(32);
    if (name != "_" && !isdigit(name.back()))
      kernel_.special_registers.emplace_back(kernel_.registers, name);
    return scopes_[function_].operands[name] = kernel_.registers++;
  }

  int read_value(Type type) {
    if (tokens_.take("(")) {
      int inner = read_value(type);
      tokens_.expect(")");
      return inner;
    }
    if (isdigit(*tokens_.peek().data()) || tokens_.peek() == "-")
      return constant(read_number(tokens_, type));
    return resolve(tokens_.pop());
  }

  Operand read_operand(Type type) {
    Operand operand;
    operand.negated = tokens_.take("!");
    operand.is_predicate = tokens_.peek().starts_with("%p") || tokens_.peek() == "p";
    int depth = 0;
    do {
      while (tokens_.take("[") || tokens_.take("{")) depth++;
      operand.registers.push_back(read_value(type));
      while (tokens_.take("+") || tokens_.peek() == "-") operand.offset += read_number(tokens_, {});
      while (depth && (tokens_.take("]") || tokens_.take("}"))) depth--;
    } while (tokens_.take("|") || (depth && tokens_.take(",")));
    return operand;
  }

  Statement statement_of(const std::string& opcode) {
    Statement s{.zero = constant(0), .all_ones = constant(~0ull)};
    for (size_t start = 0; start < opcode.size(); start += s.words.back().size() + 1) {
      s.words.push_back(opcode.substr(start, opcode.find('.', start) - start));
      if (Type type = type_of(s.words.back()); type.kind != Kind::kNone) s.types.push_back(type);
    }
    return s;
  }

  // Reads the body of the function that is called here, and returns false if there is none.
  bool write_out_call() {
    std::vector<std::string> arguments = read_names(tokens_);  // The result comes first.
    tokens_.take(",");
    auto found = declarations_.functions.find(tokens_.pop());
    if (found == declarations_.functions.end()) return false;
    tokens_.take(",");
    for (std::string& name : read_names(tokens_)) arguments.push_back(name);

    Tokens caller = std::exchange(tokens_, found->second);
    std::vector<std::string> parameters = read_names(tokens_);
    tokens_.advance();
    for (std::string& name : read_names(tokens_)) parameters.push_back(name);
    while (!tokens_.take("{")) tokens_.advance();
    Scope own{-1};
    for (size_t n = 0; n < parameters.size(); n++)
      own.operands[parameters[n]] = resolve(arguments.at(n));
    scopes_.push_back(own);
    int callers_scope = std::exchange(scope_, scopes_.size() - 1);
    int callers_function = std::exchange(function_, scope_);
    while (scope_ >= 0) read_line();
    scopes_[function_].labels[kReturn] = kernel_.code.size();
    tokens_ = caller;
    scope_ = callers_scope;
    function_ = callers_function;
    return true;
  }

  void read_instruction() {
    Instruction instruction;
    const char* start = tokens_.peek().data();
    if (tokens_.take("@")) {
      instruction.guard_is_negated = tokens_.take("!");
      instruction.guard = read_value({});
    }
    std::string opcode = tokens_.pop();
    if (tokens_.take(":")) {
      scopes_[scope_].labels[opcode] = kernel_.code.size();
      return;
    }
    while (tokens_.peek().starts_with('.')) opcode += tokens_.pop();
    Statement s = statement_of(opcode);
    if (s.is("call") && instruction.guard == kAbsent && write_out_call()) return;
    if (s.is("ret") && function_) {
      branches_.push_back({kernel_.code.size(), scope_, kReturn});
    } else if (s.is("bra")) {
      branches_.push_back({kernel_.code.size(), scope_, tokens_.pop()});
    } else if (s.is_any({"call", "brx"})) {
      tokens_.skip_to_semicolon();
    } else if (tokens_.peek() != ";") {
      do {
        s.operands.push_back(read_operand(s.types.empty() ? Type{} : s.types.back()));
      } while (tokens_.take(","));
    }
    kernel_.listings.push_back({opcode, {start, std::min(tokens_.peek().data(), start + 160)}});
    tokens_.expect(";");
    instruction.exits = s.is("exit") || (s.is("ret") && !function_);
    instruction.run = operation_for(s, instruction.members);
    if (!instruction.run) {
      const char* reason = s.is("trap") ? "a trap" : "the simulator lacks this instruction";
      instruction.run = [reason](Warp&, u32) -> bool { fault("%s", reason); };
    }
    kernel_.code.push_back(std::move(instruction));
  }

  Tokens tokens_;
  const Module& module_;
  const Declarations& declarations_;
  Kernel& kernel_;
  std::vector<Scope> scopes_{{-1}};
  int scope_ = 0;
  int function_ = 0;  // The outermost scope of the function that is being read, or of the kernel.
  std::vector<Branch> branches_;
  std::map<u64, int> constants_;
  u64 dynamic_alignment_ = 16;
};

}  // namespace

void parse(const char* ptx, Module& module) {
  Tokens tokens(ptx);
  Declarations declarations;
  std::vector<Tokens> entries;  // They are read last, since a function may follow its caller.
  while (!tokens.peek().empty()) {
    if (tokens.take(".entry")) {
      entries.push_back(tokens);
      tokens.skip_definition();
    } else if (tokens.take(".func")) {
      note_function(tokens, declarations);
    } else if (tokens.take(".section")) {
      tokens.skip_definition();
    } else if (tokens.take(".file")) {
      tokens.skip_line();
    } else if (tokens.take(".shared")) {
      declarations.shared.push_back(read_variable(tokens));
      tokens.expect(";");
    } else if (tokens.take(".global") || tokens.take(".const")) {
      read_global(tokens, module);
    } else {
      tokens.advance();
    }
  }
  for (Tokens& entry : entries) {
    auto kernel = std::make_unique<Kernel>();
    kernel->name = entry.pop();
    KernelParser(entry, module, declarations, *kernel).read();
    module.kernels[kernel->name] = std::move(kernel);
  }
}
