// The copies and fills that the host asks for, and the tensor maps that describe a kernel's copies.
#include "driver.h"

// A dry run still makes small copies, which may hold what the host computes with.
constexpr u64 kLargestDryCopy = (1 << 20) - 1;

Work copying(u64 to, Side to_side, u64 from, Side from_side, u64 size) {
  return [=] {
    if (!size) return;
    if (to_side == Side::kCard) global_at(to, size);
    if (from_side == Side::kCard) global_at(from, size);
    if (!is_dry() || size <= kLargestDryCopy)
      memmove(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
  };
}

Work filling(u64 to, u32 value, u32 element_bytes, u64 count) {
  return [=] {
    if (!count || is_dry()) return;
    u8* start = global_at(to, count * element_bytes);
    if (element_bytes == 4) std::fill_n(reinterpret_cast<u32*>(start), count, value);
    else if (element_bytes == 2) std::fill_n(reinterpret_cast<u16*>(start), count, value);
    else memset(start, value, count);
  };
}

API CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return submit(stream, "uploads", copying(to, Side::kCard, u64(from), Side::kHost, size));
}

API CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return submit(stream, "downloads", copying(u64(to), Side::kHost, from, Side::kCard, size));
}

API CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return submit(stream, "copies", copying(to, Side::kCard, from, Side::kCard, size));
}

// Either address may be the host's, so neither can be checked.
API CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return submit(stream, "copies", copying(to, Side::kHost, from, Side::kHost, size));
}

API CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return cuMemcpyHtoDAsync(to, from, size, nullptr);
}

API CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return cuMemcpyDtoHAsync(to, from, size, nullptr);
}

API CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return submit(stream, "fills", filling(to, value, 1, count));
}

API CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return submit(stream, "fills", filling(to, value, 4, count));
}

API CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return cuMemsetD8Async(to, value, count, nullptr);
}

API CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return cuMemsetD32Async(to, value, count, nullptr);
}

// Refuses what the real driver refuses, and the interleaving, steps and NaN fill that are lacking.
API CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                    void* base, const cuuint64_t* sizes, const cuuint64_t* strides,
                                    const cuuint32_t* box, const cuuint32_t* steps,
                                    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                    CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  static constexpr u16 kBytesOfType[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  count("tensor maps made");
  if (type >= std::size(kBytesOfType) || rank > 5 || interleave || fill)
    return CUDA_ERROR_INVALID_VALUE;
  TensorMap map{.base = u64(base),
                .element_bytes = kBytesOfType[type],
                .rank = u16(rank),
                .swizzle_bytes = u16(swizzle ? 16 << swizzle : 0)};
  u32 row_bytes = box[0] * map.element_bytes;
  if (map.base % 16 || row_bytes % 16 || (swizzle && row_bytes > map.swizzle_bytes))
    return CUDA_ERROR_INVALID_VALUE;
  for (u32 axis = 0; axis < rank; axis++) {
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    map.strides[axis] = axis ? strides[axis - 1] : 0;
    bool sizes_fit =
        sizes[axis] >= 1 && sizes[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256;
    bool stride_fits = map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40;
    if (!sizes_fit || !stride_fits || steps[axis] != 1) return CUDA_ERROR_INVALID_VALUE;
  }
  memcpy(out, &map, sizeof map);
  return CUDA_SUCCESS;
}
