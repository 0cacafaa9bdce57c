// Barriers, and the instructions by which the lanes of a warp exchange values.
#include "statement.h"

void MemoryBarrier::arrive(i64 count, i64 more_bytes) {
  bytes += more_bytes;
  pending -= count;
  if (pending < 0) fault("too many arrivals on an mbarrier");
  if (pending || bytes) return;
  phase ^= 1;
  pending = expected;
}

bool MemoryBarrier::land() {
  std::vector<BulkCopy> due = std::exchange(copies, {});
  for (BulkCopy& copy : due) copy();
  return !due.empty();
}

MemoryBarrier& Block::memory_barrier(u32 address) {
  auto found = memory_barriers.find(address);
  if (found == memory_barriers.end()) fault("an mbarrier was not initialised");
  return found->second;
}

Operation memory_barrier(const Statement& s) {
  enum Action {
    kOther = -1,
    kInit,
    kInvalidate,
    kExpectBytes,
    kCompleteBytes,
    kTryWait,
    kTestWait
  };
  int action = s.which({"init", "inval", "expect_tx", "complete_tx", "try_wait", "test_wait"});
  bool arrives = s.has("arrive"), waits = action == kTryWait || action == kTestWait;
  if (!arrives && action == kOther) return {};
  bool blocks = action == kTryWait && s.has("parity");
  int place = arrives || waits ? 1 : 0;  // These have a result before the address.
  return [=](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes}) {
      u32 address = s.operands[place].address(warp, lane), value = warp.in(s[place + 1])[lane];
      if (action == kInit) warp.block->memory_barriers[address] = {value, value};
      MemoryBarrier& barrier = warp.block->memory_barrier(address);
      if (arrives) {
        warp.out(s[0])[lane] = barrier.phase;
        if (action == kExpectBytes) barrier.arrive(1, value);
        else barrier.arrive(s.operands.size() > 2 ? value : 1, 0);
      } else if (action == kExpectBytes) {
        barrier.arrive(0, value);
      } else if (action == kCompleteBytes) {
        barrier.arrive(0, -i64(value));
      } else if (waits) {
        if (barrier.phase == (value & 1)) barrier.land();
        bool is_complete = barrier.phase != (value & 1);
        if (!is_complete && blocks) return false;
        warp.out(s[0])[lane] = is_complete;
      }
    }
    return true;
  };
}

Operation block_barrier(const Statement& s) {
  if (s.has("warp") || s.has("cluster")) return do_nothing;
  enum Reduction { kCount, kAny, kAll };
  int reduction = s.which({"popc", "or", "and"});
  bool reduces = s.has("red"), waits = !s.has("arrive");
  int id = s[reduces ? 1 : 0], threads = s[reduces ? 2 : 1];
  bool names_threads = s.operands.size() > (reduces ? 3 : 1);
  // All predicates are true if none is false, so that reduction counts the false ones.
  u32 flip = s.operands.back().negated != (reduction == kAll) ? kAllLanes : 0;
  return [=, result = s[0], predicate = s.operands.back().registers[0]](Warp& warp, u32 lanes) {
    int first = std::countr_zero(lanes);
    BlockBarrier& barrier = warp.block->barriers[warp.in(id)[first] & 15];
    u32 needed = warp.block->live_warps;
    if (names_threads) needed = std::min(needed, u32(warp.in(threads)[first]) / 32);
    if (warp.awaited_round < 0) {
      warp.awaited_round = barrier.round;
      barrier.arrived++;
      if (reduces) barrier.votes += std::popcount((warp.truths(predicate) ^ flip) & lanes);
    }
    if (barrier.arrived >= needed)
      barrier = {.round = barrier.round + 1, .last_votes = barrier.votes};
    if (waits && warp.awaited_round == barrier.round) return false;
    warp.awaited_round = -1;
    if (!reduces) return true;
    u32 votes = barrier.last_votes;
    for (int lane : LanesIn{lanes})
      warp.out(result)[lane] = reduction == kCount ? votes
                               : reduction == kAny ? votes > 0
                                                   : votes == 0;
    return true;
  };
}

namespace {

Operation shuffle(const Statement& s) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  int mode = s.which({"up", "down", "bfly", "idx"});
  if (mode < 0) return {};
  return
      [=, targets = s.operands[0].registers, a = s[1], b = s[2], c = s[3]](Warp& warp, u32 lanes) {
        const u64 *values = warp.in(a), *steps = warp.in(b), *limits = warp.in(c);
        Lanes result, is_inside;
        int sources[32];
        for (int lane = 0; lane < 32; lane++) {
          int step = steps[lane] & 31, segment = limits[lane] >> 8 & 31;
          int edge = (lane & segment) | (limits[lane] & 31 & ~segment);
          int source = mode == kUp          ? lane - step
                       : mode == kDown      ? lane + step
                       : mode == kButterfly ? lane ^ step
                                            : (lane & segment) | (step & ~segment);
          bool inside = mode == kUp ? source >= edge : source <= edge;
          is_inside[lane] = inside;
          sources[lane] = inside ? source : lane;
        }
        for (int lane = 0; lane < 32; lane++) result[lane] = values[sources[lane]];
        warp.set(targets[0], result.data(), lanes);
        if (targets.size() > 1) warp.set(targets[1], is_inside.data(), lanes);
        return true;
      };
}

// Gives each lane a function of the warp and of the active lanes that its last operand names.
template <class Function> Operation over_members(const Statement& s, Function function) {
  return [=, target = s[0], members = s.operands.back().registers[0]](Warp& warp, u32 lanes) {
    Lanes result{};
    u32 last_mask = 0;  // Lanes usually name the same members, so one value serves them all.
    u64 value = 0;
    for (int lane : LanesIn{lanes}) {
      u32 mask = warp.in(members)[lane] & lanes;
      if (std::exchange(last_mask, mask) != mask) value = function(warp, mask);
      result[lane] = value;
    }
    warp.set(target, result.data(), lanes);
    return true;
  };
}

Operation vote(const Statement& s) {
  enum Mode { kAll, kAny, kBallot };
  int mode = s.which({"all", "any", "ballot"});
  if (mode < 0) return {};
  u32 flip = s.operands[1].negated ? kAllLanes : 0;
  return over_members(s, [=, predicate = s[1]](Warp& warp, u32 members) -> u32 {
    u32 ayes = (warp.truths(predicate) ^ flip) & members;
    return mode == kAll ? ayes == members : mode == kAny ? ayes != 0 : ayes;
  });
}

Operation reduce(const Statement& s) {
  int mode = s.which({"add", "min", "max", "and", "or", "xor"});
  if (mode < 0 || s.types[0].is_float()) return {};
  return over_members(s, [mode, type = s.types[0], source = s[1]](Warp& warp, u32 members) {
    i64 total = type.extend(warp.in(source)[std::countr_zero(members)]);
    for (int lane : LanesIn{members & (members - 1)}) {
      i64 value = type.extend(warp.in(source)[lane]);
      i64 by_mode[] = {total + value, std::min(total, value), std::max(total, value),
                       total & value, total | value,          total ^ value};
      total = by_mode[mode];
    }
    return total;
  });
}

// The lowest member is elected.
Operation elect(const Statement& s) {
  return [targets = s.operands[0].registers, members = s[1]](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes}) {
      int leader = std::countr_zero(u32(warp.in(members)[lane] & lanes));
      warp.out(targets[0])[lane] = leader;
      warp.out(targets.back())[lane] = leader == lane;
    }
    return true;
  };
}

}  // namespace

Operation across_lanes(const Statement& s) {
  if (s.is("shfl")) return shuffle(s);
  if (s.is("vote")) return vote(s);
  if (s.is("redux")) return reduce(s);
  if (s.is("elect")) return elect(s);
  return [target = s[0]](Warp& warp, u32 lanes) {  // This is `activemask`.
    for (int lane : LanesIn{lanes}) warp.out(target)[lane] = lanes;
    return true;
  };
}
