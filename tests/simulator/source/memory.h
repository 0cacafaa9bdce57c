// The card's global memory. It is the host's own, so only the extents of allocations are tracked.
#pragma once
#include "common.h"

struct Extent {
  u64 start = 0, size = 0;

  bool holds(u64 address, u64 bytes) const {
    return address - start < size && bytes <= size - (address - start);
  }
};

// Makes a range legal for kernels and copies.
void add_extent(Extent extent);

// Makes the range that starts at an address illegal again.
void remove_extent(u64 start);

// Returns the allocation that an address is in, or an empty extent.
Extent extent_around(u64 address);

// Returns a pointer to some bytes of global memory, or faults if no one allocation holds them.
u8* global_at(u64 address, u64 size);

// What `cuTensorMapEncodeTiled` writes, for the tensor memory accelerator (TMA) to read.
struct TensorMap {
  u64 base, strides[5], sizes[5];
  u16 box[5], element_bytes, rank, swizzle_bytes;
};

// Returns where a byte of shared memory goes when rows of `span` bytes are swizzled.
inline u32 swizzled(u32 address, u32 span) {
  return span ? address ^ ((address >> 7 & (span / 16 - 1)) << 4) : address;
}
