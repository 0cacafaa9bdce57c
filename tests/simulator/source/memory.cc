// The extents of global memory, and the check of every address against them.
#include "memory.h"

namespace {

// Maps starts to sizes. It is never destroyed, because XLA frees memory while the process exits.
std::map<u64, u64>& extents() {
  static auto& all = *new std::map<u64, u64>;
  return all;
}

// A kernel uses few allocations, so the latest ones are tried first.
std::array<Extent, 4> recent;
size_t oldest = 0;

}  // namespace

void add_extent(Extent extent) {
  extents()[extent.start] = extent.size;
  recent = {};
}

void remove_extent(u64 start) {
  extents().erase(start);
  recent = {};
}

Extent extent_around(u64 address) {
  for (const Extent& extent : recent)
    if (extent.holds(address, 1)) return extent;
  auto next = extents().upper_bound(address);
  if (next == extents().begin()) return {};
  Extent before{std::prev(next)->first, std::prev(next)->second};
  if (!before.holds(address, 1)) return {};
  return recent[oldest++ % recent.size()] = before;
}

u8* global_at(u64 address, u64 size) {
  if (extent_around(address).holds(address, size)) return reinterpret_cast<u8*>(address);
  auto next = extents().upper_bound(address);
  if (next == extents().begin()) fault("illegal address %#lx", address);
  auto [start, length] = *std::prev(next);
  fault("illegal address: %lu bytes from byte %lu of an allocation of %lu", size, address - start,
        length);
}
