// Runs warps, blocks and grids. Each warp runs alone until it must wait, which exposes races that
// warps in step would hide.
#include "warp.h"

#include <immintrin.h>

namespace {

const bool backwards = setting("SIMULATOR_BACKWARDS");

// A warp that spins lets the others run after this many instructions.
constexpr u64 kLongestTurn = 1 << 22;
constexpr u64 kLongestBlock = 1ull << 32;

// Writes `value` for the lanes of a mask.
void assign(int* lanes, u32 mask, int value) {
  for (int lane = 0; lane < 32; lane++) lanes[lane] = mask >> lane & 1 ? value : lanes[lane];
}

// The lanes that run next, which are all at the same instruction.
struct Group {
  u32 lanes = 0;
  int at = kAbsent;
  int stop = kAbsent;  // The next instruction at which other lanes stand, and will join these.
};

// The lanes at the lowest address go first, so that the sides of a branch meet again.
Group next_group(const Warp& warp, u32 stalled) {
  Group group;
  u32 ready = warp.alive & ~stalled;
  for (int lane = 0; lane < 32; lane++) {
    int at = warp.next[lane];
    group.at = std::min(group.at, ready >> lane & 1 ? at : kAbsent);
  }
  for (int lane = 0; lane < 32; lane++) group.lanes |= u32(warp.next[lane] == group.at) << lane;
  group.lanes &= warp.alive;
  for (int lane : LanesIn{warp.alive & ~group.lanes})
    if (warp.next[lane] > group.at) group.stop = std::min(group.stop, warp.next[lane]);
  return group;
}

Dimensions coordinates(u64 index, Dimensions size) {
  return {u32(index % size[0]), u32(index / size[0] % size[1]), u32(index / size[0] / size[1])};
}

int axis_of(const std::string& name) { return name.back() - 'x'; }

bool names_the_block(const std::string& name) {
  return name.starts_with("%ctaid") || name.starts_with("%clusterid");
}

// Returns a special register that is the same in every block.
u64 special_value(const std::string& name, u32 thread, Dimensions grid, Dimensions size) {
  if (name.starts_with("%tid")) return coordinates(thread, size)[axis_of(name)];
  if (name.starts_with("%ntid")) return size[axis_of(name)];
  if (name.starts_with("%nctaid") || name.starts_with("%nclusterid")) return grid[axis_of(name)];
  if (name.starts_with("%cluster_ncta")) return 1;
  if (name.starts_with("%cluster_cta")) return 0;
  if (name == "%laneid") return thread % 32;
  if (name == "%warpid") return thread / 32;
  if (name == "%lanemask_lt") return (1u << thread % 32) - 1;
  fault("the simulator lacks the register %s", name.c_str());
}

// Sets what stays the same for a warp through all the blocks of a grid.
void prepare(Warp& warp, Kernel& kernel, Dimensions grid, Dimensions size) {
  warp.kernel = &kernel;
  if (warp.registers.size() < size_t(kernel.registers)) warp.registers.resize(kernel.registers);
  warp.local.resize(32 * kernel.local_bytes);
  for (auto& [operand, name] : kernel.special_registers) {
    if (names_the_block(name)) continue;
    for (int lane = 0; lane < 32; lane++)
      warp.out(operand)[lane] = special_value(name, 32 * warp.index + lane, grid, size);
  }
}

void restart(Warp& warp, u32 threads_in_block) {
  u32 threads = threads_in_block - 32 * warp.index;
  warp.alive = threads >= 32 ? kAllLanes : (1u << threads) - 1;
  warp.awaited_round = -1;
  std::fill_n(warp.next, 32, 0);
  if (!std::exchange(warp.has_copied, false)) return;
  for (auto& copies : warp.small_copies) copies.clear();
  for (auto& stores : warp.bulk_stores) stores.clear();
}

// Stores to global memory land when their warp exits, even if it never awaited them.
void finish(Warp& warp) {
  warp.block->live_warps--;
  if (!warp.has_copied) return;
  for (auto& stores : warp.bulk_stores) {
    stores.commit();
    stores.wait(0);
  }
}

// No warp can go on. Copies in flight may still release one, and otherwise this is a deadlock.
void unblock(Block& block, Warp* warps) {
  bool landed = false;
  for (auto& [address, barrier] : block.memory_barriers) landed |= barrier.land();
  if (landed) return;
  while (!warps->alive) warps++;
  const Listing& listing = warps->kernel->listings[warps->next[std::countr_zero(warps->alive)]];
  fault("deadlock: warp %d waits at `%s`", warps->index, listing.text.c_str());
}

void run_block(Block& block, Warp* warps, u32 count) {
  u64 total = 0;
  while (block.live_warps) {
    u64 steps = 0;
    for (u32 n = 0; n < count; n++) {
      Warp& warp = warps[backwards ? count - 1 - n : n];
      if (!warp.alive) continue;
      steps += warp.advance();
      if (!warp.alive) finish(warp);
    }
    total += steps;
    if (total > kLongestBlock) fault("the kernel does not end");
    if (!steps) unblock(block, warps);
  }
}

}  // namespace

void Warp::blend(u64* __restrict words, const u64* __restrict values, u32 lanes) {
  for (u64 lane = 0; lane < 32; lane++) {
    u64 taken = -(u64(lanes) >> lane & 1);
    words[lane] = (values[lane] & taken) | (words[lane] & ~taken);
  }
}

u32 Warp::truths(int operand) const {
  const __m256i* words = reinterpret_cast<const __m256i*>(in(operand));
  u32 mask = 0;
  for (int n = 0; n < 8; n++)
    mask |= u32(_mm256_movemask_pd(_mm256_castsi256_pd(_mm256_slli_epi64(words[n], 63)))) << 4 * n;
  return mask;
}

u8* Warp::at(Space space, u64 address, u32 size, int lane) {
  if (address & (size - 1)) fault("misaligned access of %u bytes", size);
  if (space == Space::kGeneric) space = space_of(address);
  if (space == Space::kGlobal) return global_at(address, size);
  if (space == Space::kShared) return block->at(u32(address), size);
  if (u32(address) + u64(size) > kernel->local_bytes) fault("local memory out of bounds");
  return &local[lane * kernel->local_bytes + u32(address)];
}

u64 Warp::advance() {
  Instruction* code = kernel->code.data();
  u64 steps = 0;
  u32 stalled = 0;
  while (alive & ~stalled && steps < kLongestTurn) {
    auto [group, now, stop] = next_group(*this, stalled);
    stalled &= ~group;
    try {
      while (group && now != stop && steps < kLongestTurn) {
        Instruction& instruction = code[now];
        u32 lanes = group;
        if (instruction.guard != kAbsent)
          lanes &=
              instruction.guard_is_negated ? ~truths(instruction.guard) : truths(instruction.guard);
        bool branches = lanes && instruction.target != kAbsent;
        if (lanes && instruction.exits) {
          alive &= ~lanes;
          group &= ~lanes;
          stalled = 0;  // Other lanes may have been waiting for these.
        } else if (lanes && !branches) {
          bool lacks_members = instruction.members != kAbsent &&
                               in(instruction.members)[std::countr_zero(lanes)] & alive & ~group;
          if (lacks_members || !instruction.run(*this, lanes)) {
            stalled |= group;
            break;
          }
        }
        steps++;
        instruction.executed++;
        now++;
        if (!branches) continue;
        if (lanes != alive) {
          assign(next, lanes, instruction.target);
          group &= ~lanes;
          break;
        }
        now = instruction.target;
      }
    } catch (std::runtime_error& error) {
      fault("%s, in warp %d at `%s`", error.what(), index, kernel->listings[now].text.c_str());
    }
    assign(next, group, now);
  }
  return steps;
}

void run_grid(Kernel& kernel, Dimensions grid, Dimensions size, u32 dynamic_shared) {
  static Warp* warps = new Warp[32];  // Launches reuse them, to save allocating their registers.
  u32 threads = size[0] * size[1] * size[2], count = (threads + 31) / 32;
  u64 blocks = u64(grid[0]) * grid[1] * grid[2];
  Block block;
  block.shared.resize(kernel.shared_end + dynamic_shared);
  for (u32 index = 0; index < count; index++) {
    warps[index].index = index;
    warps[index].block = &block;
    prepare(warps[index], kernel, grid, size);
  }
  std::vector<std::pair<int, int>> block_ids;  // Registers and their axes.
  for (auto& [operand, name] : kernel.special_registers)
    if (names_the_block(name)) block_ids.emplace_back(operand, axis_of(name));

  for (u64 n = 0; n < blocks; n++) {
    u64 id = backwards ? blocks - 1 - n : n;
    Dimensions place = coordinates(id, grid);
    std::fill(block.shared.begin() + kSharedStart, block.shared.end(), kSpoiled);
    block.barriers = {};
    block.memory_barriers.clear();
    block.live_warps = count;
    for (u32 index = 0; index < count; index++) {
      restart(warps[index], threads);
      for (auto [operand, axis] : block_ids) warps[index].registers[operand].fill(place[axis]);
    }
    try {
      run_block(block, warps, count);
    } catch (std::runtime_error& error) {
      fault("%s, in block %lu of %s", error.what(), id, kernel.name.c_str());
    }
  }
}
