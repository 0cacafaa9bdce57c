// A parsed program: modules hold kernels, and kernels hold instructions.
#pragma once
#include "common.h"

// One register of a warp, which has a word for each of the 32 threads, or lanes.
struct alignas(64) Lanes : std::array<u64, 32> {};

struct Warp;

// Executes an instruction in the lanes of a mask. It returns false if they must wait and try again.
using Operation = std::function<bool(Warp&, u32 lanes)>;

constexpr int kAbsent = INT_MAX;

struct Instruction {
  Operation run;
  int guard = kAbsent;    // The predicate register in `@p`.
  int target = kAbsent;   // Where a branch goes.
  int members = kAbsent;  // The register that names the lanes which must execute this together.
  bool guard_is_negated = false;
  bool exits = false;
  u64 executed = 0;
};

// The source of an instruction, for messages and profiles.
struct Listing {
  std::string opcode, text;
};

struct Parameter {
  u32 offset, size;
};

// Shared addresses start here, so that a null or slightly negative one faults.
constexpr u32 kSharedStart = 1024;

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Listing> listings;                               // One for each instruction.
  std::vector<Lanes> constants;                                // The operand ~n is constants[n].
  std::vector<std::pair<int, std::string>> special_registers;  // Those such as %tid.x.
  std::vector<Parameter> parameters;
  alignas(128) u8 arguments[8192];
  int registers = 0;
  u32 shared_end = kSharedStart;  // Dynamic shared memory starts here.
  u32 local_bytes = 0;
  u32 most_dynamic_shared = 48 << 10;
  u32 most_threads = 1024;

  // XLA's precompiled kernels have no PTX. This does the work of one, given its arguments and
  // the blocks along the first axis of its grid.
  void (*on_host)(const u8* arguments, u32 blocks) = nullptr;

  // These are counted for SIMULATOR_PROFILE.
  u64 launches = 0, shared_passes = 0, ideal_shared_passes = 0;
};

struct Global {
  u64 address, size;
};

struct Module {
  std::map<std::string, std::unique_ptr<Kernel>> kernels;
  std::map<std::string, Global> globals;
};

// Adds the kernels and variables of a PTX text to a module.
void parse(const char* ptx, Module& module);

using Dimensions = std::array<u32, 3>;

// Runs the blocks of a grid one after another, so no block may wait for a later one.
void run_grid(Kernel& kernel, Dimensions grid, Dimensions block_size, u32 dynamic_shared);
