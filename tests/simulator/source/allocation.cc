// Allocates memory on the card and pinned memory on the host. Fresh memory on the card holds NaN.
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

namespace {

constexpr u64 kGranularity = 2 << 20;
constexpr u64 kPatternBytes = 8 << 20;

u64 used_bytes = 0;

// Holds the starts of pinned allocations. It outlives XLA's last calls.
std::vector<u64>& pinned() {
  static auto& starts = *new std::vector<u64>;
  return starts;
}

// Returns the start of new addresses, which take no memory until they are written. A gap follows
// them, so that running over the end never reaches another allocation.
u64 reserve(u64 size, u64 alignment = kGranularity) {
  void* start = mmap(nullptr, size + 2 * alignment, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 0;
  return (u64(start) + alignment - 1) / alignment * alignment;
}

// Returns a file in memory whose bytes are all 0xff, which is NaN in every floating-point type.
int make_pattern() {
  int file = memfd_create("simulator-nan", MFD_CLOEXEC);
  std::vector<u8> bytes(1 << 16, 0xff);
  for (u64 done = 0; done < kPatternBytes; done += bytes.size())
    if (write(file, bytes.data(), bytes.size()) != i64(bytes.size())) return -1;
  return file;
}

// Maps private copies of the pattern over a range, so that a page costs nothing until it is used.
void fill_with_nan(u64 start, u64 size) {
  if (is_dry()) return;
  static const int pattern = make_pattern();
  for (u64 done = 0; done < size; done += kPatternBytes) {
    void* at = reinterpret_cast<void*>(start + done);
    u64 length = std::min(kPatternBytes, size - done);
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(at, length, PROT_READ | PROT_WRITE, flags, pattern, 0) == MAP_FAILED)
      memset(at, 0xff, length);
  }
}

// Makes a range illegal, and gives its pages back. What is around it in its extent stays legal.
void release(u64 start, u64 size) {
  mmap(reinterpret_cast<void*>(start), size, PROT_READ | PROT_WRITE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
  Extent whole = extent_around(start);
  remove_extent(whole.start);
  u64 end = start + size, whole_end = whole.start + whole.size;
  if (whole.size && whole.start < start) add_extent({whole.start, start - whole.start});
  if (end < whole_end) add_extent({end, whole_end - end});
}

// Counts some of the card's memory as used, unless too little is free.
bool charge(u64 size) {
  size_t free, total;
  cuMemGetInfo(&free, &total);
  if (size > free) return false;
  used_bytes += size;
  return true;
}

}  // namespace

API CUresult cuMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  cuDeviceTotalMem(total, 0);
  *free = *total - used_bytes;
  return CUDA_SUCCESS;
}

API CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  Lock lock;
  if (!charge(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *start = reserve(size);
  if (!*start) {
    used_bytes -= size;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  fill_with_nan(*start, size);
  add_extent({*start, size});
  return CUDA_SUCCESS;
}

API CUresult cuMemFree(CUdeviceptr start) {
  Lock lock;
  u64 size = extent_around(start).size;
  release(start, size);
  used_bytes -= size;
  return CUDA_SUCCESS;
}

// With virtual memory management, addresses and memory are taken apart and then mapped together.

API CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                           CUmemAllocationGranularity_flags) {
  *size = kGranularity;
  return CUDA_SUCCESS;
}

API CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr,
                                 unsigned long long) {
  *start = reserve(size, std::max(alignment, kGranularity));
  return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

API CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  munmap(reinterpret_cast<void*>(start), size);
  return CUDA_SUCCESS;
}

// A handle points to the size of its memory.
API CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                         const CUmemAllocationProp*, unsigned long long) {
  Lock lock;
  if (!charge(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = u64(new u64(size));
  return CUDA_SUCCESS;
}

API CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock;
  used_bytes -= *reinterpret_cast<u64*>(handle);
  return CUDA_SUCCESS;
}

API CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle,
                      unsigned long long) {
  Lock lock;
  fill_with_nan(start, size);
  // An array may span two mappings that touch, so they become one extent.
  Extent before = extent_around(start - 1);
  add_extent(before.size ? Extent{before.start, before.size + size} : Extent{start, size});
  return CUDA_SUCCESS;
}

API CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  Lock lock;
  release(start, size);
  return CUDA_SUCCESS;
}

SUCCEEDS(cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))

API CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  Lock lock;
  u64 start = reserve(size);
  if (!start) return CUDA_ERROR_OUT_OF_MEMORY;
  madvise(reinterpret_cast<void*>(start), size, MADV_HUGEPAGE);  // Large copies then fault less.
  add_extent({start, size});
  pinned().push_back(start);
  *pointer = reinterpret_cast<void*>(start);
  return CUDA_SUCCESS;
}

API CUresult cuMemFreeHost(void* pointer) {
  Lock lock;
  release(u64(pointer), extent_around(u64(pointer)).size);
  std::erase(pinned(), u64(pointer));
  return CUDA_SUCCESS;
}

SUCCEEDS(cuMemHostRegister(void*, size_t, unsigned))
SUCCEEDS(cuMemHostUnregister(void*))

API CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  *address = u64(pointer);
  return CUDA_SUCCESS;
}

API CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  Lock lock;
  Extent extent = extent_around(address);
  if (start) *start = extent.start;
  if (size) *size = extent.size;
  return extent.size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

API CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute,
                                   CUdeviceptr address) {
  Lock lock;
  Extent extent = extent_around(address);
  bool is_pinned = std::count(pinned().begin(), pinned().end(), extent.start);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *static_cast<CUcontext*>(value) = extent.size ? only_context() : nullptr;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      *static_cast<u64*>(value) = extent.start;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      *static_cast<u64*>(value) = extent.size;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(value) = 0;
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<int*>(value) = !extent.size ? 0
                                  : is_pinned  ? CU_MEMORYTYPE_HOST
                                               : CU_MEMORYTYPE_DEVICE;
      break;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
  return extent.size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                    CUdeviceptr address) {
  for (unsigned n = 0; n < count; n++) cuPointerGetAttribute(values[n], attributes[n], address);
  return CUDA_SUCCESS;
}
