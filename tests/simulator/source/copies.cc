// Asynchronous copies between global and shared memory: `cp.async`, and the bulk copies of the
// tensor memory accelerator (TMA). Each fills its shared target with NaN when it starts, and lands
// only when it is awaited.
#include "statement.h"

namespace {

using Corner = std::array<int, 5>;

// Copies between shared and global memory. Outside a tensor, `global` is null: a load gives zeros
// there, and a store does nothing.
void transfer(u8* shared, u8* global, u32 size, bool loads) {
  if (global) memcpy(loads ? shared : global, loads ? global : shared, size);
  else if (loads) memset(shared, 0, size);
}

void copy_box(Block& block, const TensorMap& tensor, Corner corner, u32 shared, bool loads) {
  u32 rows = 1;
  for (int axis = 1; axis < tensor.rank; axis++) rows *= tensor.box[axis];
  // Swizzling moves pieces of 16 bytes, so only a box that crosses an edge needs smaller steps.
  bool crosses_edge = corner[0] < 0 || u64(corner[0]) + tensor.box[0] > tensor.sizes[0];
  u32 step = crosses_edge ? 1 : 16 / tensor.element_bytes, size = step * tensor.element_bytes;
  for (u32 row = 0; row < rows; row++) {
    u64 start = tensor.base;
    bool row_is_inside = true;
    for (u32 axis = 1, rest = row; axis < tensor.rank; axis++) {
      u64 index = i64(corner[axis]) + rest % tensor.box[axis];
      rest /= tensor.box[axis];
      row_is_inside &= index < tensor.sizes[axis];
      start += index * tensor.strides[axis];
    }
    for (u32 n = 0; n < tensor.box[0]; n += step, shared += size) {
      u64 index = i64(corner[0]) + n;
      bool is_inside = row_is_inside && index < tensor.sizes[0];
      u8* global = is_inside ? global_at(start + index * tensor.element_bytes, size) : nullptr;
      transfer(block.at(swizzled(shared, tensor.swizzle_bytes), size), global, size, loads);
    }
  }
}

void start_bulk_copy(const Statement& s, bool loads, bool is_tiled, Warp& warp, int lane) {
  Block& block = *warp.block;
  const Operand& far = s.operands[loads ? 1 : 0];
  u32 shared = s.operands[loads ? 0 : 1].address(warp, lane), bytes = warp.in(s[2])[lane];
  u64 global = far.address(warp, lane);
  TensorMap tensor{};
  Corner corner{};
  if (is_tiled) {
    memcpy(&tensor, warp.at(Space::kGlobal, global, 64, lane), sizeof tensor);
    if (tensor.rank + 1u != far.registers.size()) fault("the tensor map has another rank");
    bytes = tensor.element_bytes;
    for (int axis = 0; axis < tensor.rank; axis++) {
      corner[axis] = warp.in(far.registers[axis + 1])[lane];
      bytes *= tensor.box[axis];
    }
    if (corner[0] * tensor.element_bytes % 16) fault("a TMA box must start on 16 bytes");
  }
  if (shared % (is_tiled ? 128 : 16) || global % 16 || bytes % 16) fault("misaligned bulk copy");
  auto copy = [=, &block] {
    if (is_tiled) copy_box(block, tensor, corner, shared, loads);
    else transfer(block.at(shared, bytes), global_at(global, bytes), bytes, loads);
  };
  if (!loads) {
    warp.has_copied = true;
    warp.bulk_stores[lane].start(copy);
    return;
  }
  for (u32 n = 0; n < bytes; n += 16)
    memset(block.at(swizzled(shared + n, tensor.swizzle_bytes), 16), kSpoiled, 16);
  MemoryBarrier& barrier = block.memory_barrier(s.operands[is_tiled ? 2 : 3].address(warp, lane));
  barrier.copies.push_back([=, &barrier] {
    copy();
    barrier.arrive(0, -i64(bytes));
  });
}

Operation bulk_copy(const Statement& s) {
  if (s.has_prefix("multicast") || s.has_prefix("im2col") || s.has_prefix("tile::") ||
      !s.has("global"))
    return {};
  return [s, loads = s.has_prefix("mbarrier"), is_tiled = s.has("tensor")](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes}) start_bulk_copy(s, loads, is_tiled, warp, lane);
    return true;
  };
}

// An optional fourth operand says how many bytes to read, or whether to read none. The rest of the
// target gets zeros.
Operation small_copy(const Statement& s) {
  bool is_partial = s.operands.size() > 3u + s.has("L2::cache_hint");
  bool may_ignore = is_partial && s.operands[3].is_predicate;
  return [=, to = s.operands[0], from = s.operands[1], bytes = s[2], part = s[3]](Warp& warp,
                                                                                  u32 lanes) {
    u32 size = warp.in(bytes)[0];
    count_bank_passes(warp, to, lanes, size);
    warp.has_copied = true;
    for (int lane : LanesIn{lanes}) {
      u32 taken = is_partial ? warp.in(part)[lane] : size;
      if (may_ignore) taken = taken & 1 ? 0 : size;
      if (taken > size) fault("a copy of %u bytes reads %u", size, taken);
      SmallCopy copy{warp.at(Space::kShared, to.address(warp, lane), size, lane), size, {}};
      const u8* source =
          taken ? warp.at(Space::kGlobal, from.address(warp, lane), size, lane) : nullptr;
      if (taken == 16) {  // Constant sizes make the usual case two instructions.
        memcpy(&copy.data, source, 16);
        memset(copy.target, kSpoiled, 16);
      } else {
        std::copy_n(source, taken, copy.data.begin());
        memset(copy.target, kSpoiled, size);
      }
      warp.small_copies[lane].start(copy);
    }
    return true;
  };
}

Operation commit_or_wait(const Statement& s) {
  bool commits = !s.has("wait_group"), waits = !s.has("commit_group"), is_bulk = s.has("bulk");
  return [=, in_flight = s[0]](Warp& warp, u32 lanes) {
    warp.has_copied = true;
    auto apply = [&](auto& groups) {
      if (commits) groups.commit();
      if (waits) groups.wait(warp.in(in_flight)[0]);
    };
    for (int lane : LanesIn{lanes}) {
      if (is_bulk) apply(warp.bulk_stores[lane]);
      else apply(warp.small_copies[lane]);
    }
    return true;
  };
}

}  // namespace

Operation async_copy(const Statement& s) {
  if (s.has("prefetch")) return do_nothing;
  if (s.has("reduce") || s.has("mbarrier")) return {};
  if (s.which({"commit_group", "wait_all", "wait_group"}) >= 0) return commit_or_wait(s);
  return s.has("bulk") ? bulk_copy(s) : small_copy(s);
}
