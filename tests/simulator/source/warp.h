// The state of a running block and its warps.
//
// It is as unkind as a card may be. Fresh shared memory holds NaN. An asynchronous copy spoils its
// target when it starts, and lands only when it is awaited.
#pragma once
#include "kernel.h"
#include "memory.h"

constexpr u32 kAllLanes = ~0u;
constexpr u8 kSpoiled = 0xff;  // Bytes of this value are NaN in every floating-point type.

// The lanes of a mask, for a loop: `for (int lane : LanesIn{mask})`.
struct LanesIn {
  u32 mask;

  LanesIn begin() const { return *this; }
  LanesIn end() const { return {0}; }
  bool operator!=(LanesIn other) const { return mask != other.mask; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
};

// A generic address carries the number of its space in its top bits.
enum class Space { kGlobal, kShared, kLocal, kGeneric };
constexpr int kSpaceShift = 60;

inline Space space_of(u64 generic_address) {
  u64 number = generic_address >> kSpaceShift;
  return number < u64(Space::kGeneric) ? Space(number) : Space::kGlobal;
}

using BulkCopy = std::function<void()>;

// A copy of `cp.async`, which has read its source and has yet to write its target.
struct SmallCopy {
  u8* target;
  u32 size;
  std::array<u8, 16> data;

  void operator()() const {
    if (size == 16) memcpy(target, &data, 16);  // A constant size makes this one instruction.
    else memcpy(target, &data, size);
  }
};

// One thread's asynchronous copies, in the groups that it has committed.
template <class Copy> class CopyGroups {
 public:
  void start(Copy copy) { copies_.push_back(std::move(copy)); }
  void commit() { ends_.push_back(copies_.size()); }
  void clear() {
    copies_.clear();
    ends_.clear();
  }
  // Lands every committed group but the latest `in_flight`.
  void wait(size_t in_flight) {
    if (ends_.size() <= in_flight) return;
    size_t groups = ends_.size() - in_flight, due = ends_[groups - 1];
    for (size_t n = 0; n < due; n++) copies_[n]();
    copies_.erase(copies_.begin(), copies_.begin() + due);
    ends_.erase(ends_.begin(), ends_.begin() + groups);
    for (size_t& end : ends_) end -= due;
  }

 private:
  std::vector<Copy> copies_;
  std::vector<size_t> ends_;  // Where each committed group ends in `copies_`.
};

// An `mbarrier`. Its phase flips when it awaits no more arrivals and no more bytes.
struct MemoryBarrier {
  i64 expected = 0, pending = 0, bytes = 0;
  u32 phase = 0;
  std::vector<BulkCopy> copies;  // Those that have yet to land.

  void arrive(i64 count, i64 more_bytes);
  bool land();  // Returns whether there was a copy to land.
};

// One of the barriers of `bar.sync`.
struct BlockBarrier {
  u32 arrived = 0, round = 0;
  u32 votes = 0, last_votes = 0;  // These are for `bar.red`, in this round and the one before.
};

struct Block {
  std::array<BlockBarrier, 16> barriers;
  std::map<u32, MemoryBarrier> memory_barriers;
  std::vector<u8> shared;
  u32 live_warps = 0;

  bool holds(u64 address, u64 size) const {
    return address >= kSharedStart && address + size <= shared.size();
  }
  u8* at(u64 address, u64 size) {
    if (!holds(address, size))
      fault("illegal address: shared byte %ld of %lu", address - kSharedStart,
            shared.size() - kSharedStart);
    return &shared[address];
  }
  MemoryBarrier& memory_barrier(u32 address);
};

struct Warp {
  Kernel* kernel;
  Block* block;
  int index;
  u32 alive;               // The lanes that have not exited.
  u32 carry;               // Each lane's carry flag.
  i64 awaited_round = -1;  // The round of the block's barrier that the warp waits in, if any.
  std::vector<Lanes> registers;
  std::vector<u8> local;
  alignas(64) int next[32];  // Each lane's next instruction.
  bool has_copied = false;   // While this is false, the groups below are all empty.
  CopyGroups<SmallCopy> small_copies[32];
  CopyGroups<BulkCopy> bulk_stores[32];

  // Returns the lanes of an operand, which is a register or a constant.
  const u64* in(int operand) const {
    return (operand < 0 ? kernel->constants[~operand] : registers[operand]).data();
  }
  u64* out(int operand) { return registers[operand].data(); }

  void set(int operand, const u64* __restrict values, u32 lanes) {
    u64* words = out(operand);
    if (lanes != kAllLanes) return blend(words, values, lanes);
    for (int lane = 0; lane < 32; lane++) words[lane] = values[lane];
  }

  // Returns the mask of the lanes in which a predicate is true.
  u32 truths(int operand) const;

  // Returns a pointer to a lane's bytes, or faults if they are misaligned or out of bounds. The
  // size is a power of two.
  u8* at(Space space, u64 address, u32 size, int lane);

  // Runs until every lane has exited or waits, and returns the number of instructions.
  u64 advance();

 private:
  static void blend(u64* words, const u64* values, u32 lanes);
};
