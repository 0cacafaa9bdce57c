// As much of CUDA's runtime, cuDNN and NVML as XLA needs to start, and XLA's precompiled kernels.
#include <library_types.h>

#include <compare>
#include <numeric>

#include "driver.h"

namespace {

constexpr int kCudnnMajor = 9, kCudnnMinor = 30;
constexpr int kNvmlNotSupported = 3, kNvmlUnsigned = 1;

// Maps the host's symbol of each precompiled kernel to its stand-in.
std::map<const void*, Kernel*>& precompiled() {
  static auto& kernels = *new std::map<const void*, Kernel*>;
  return kernels;
}

// XLA makes the array of pointers for a batched cuBLAS call with this.
void make_batch_pointers(const u8* bytes, u32) {
  struct {
    u64 base, stride, count, pointers;
  } arguments;
  memcpy(&arguments, bytes, sizeof arguments);
  u64* pointers = reinterpret_cast<u64*>(global_at(arguments.pointers, 8 * arguments.count));
  for (u64 n = 0; n < arguments.count; n++) pointers[n] = arguments.base + n * arguments.stride;
}

// XLA's top-k for up to 16 float32 numbers. A block takes one row, and a tie goes to the first.
void top_k(const u8* bytes, u32 rows) {
  struct {
    u64 numbers;
    u32 length;
    u64 values, indices;
    u32 k;
  } arguments;
  memcpy(&arguments, bytes, offsetof(decltype(arguments), k) + sizeof arguments.k);
  u64 length = arguments.length, k = arguments.k;
  auto* numbers = reinterpret_cast<float*>(global_at(arguments.numbers, 4 * rows * length));
  auto* values = reinterpret_cast<float*>(global_at(arguments.values, 4 * rows * k));
  auto* indices = reinterpret_cast<u32*>(global_at(arguments.indices, 4 * rows * k));
  std::vector<u32> order(length);
  for (u32 row = 0; row < rows; row++, numbers += length) {
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](u32 a, u32 b) {
      auto comparison = std::strong_order(numbers[a], numbers[b]);
      return comparison == 0 ? a < b : comparison > 0;
    });
    for (u64 n = 0; n < k; n++) {
      *values++ = numbers[order[n]];
      *indices++ = order[n];
    }
  }
}

// These only delay the autotuner's candidates, or prepare and compare their buffers.
bool serves_autotuning(const char* name) {
  for (const char* part : {"delay", "redzone", "comparison", "repeat"})
    if (strcasestr(name, part)) return true;
  return false;
}

}  // namespace

// A precompiled kernel has only machine code. Launching one without a stand-in is a fault.
API void __cudaRegisterFunction(void*, const void* symbol, char*, const char* name) {
  Lock lock;
  Kernel* kernel = precompiled()[symbol] = new Kernel;
  kernel->name = name;
  if (strstr(name, "MakeBatchPointers")) {
    kernel->parameters = {{0, 8}, {8, 8}, {16, 8}, {24, 8}};
    kernel->on_host = make_batch_pointers;
  } else if (strstr(name, "stream_executor4cuda3RunILm") && strstr(name, "Ef")) {
    kernel->parameters = {{0, 8}, {8, 4}, {16, 8}, {24, 8}, {32, 4}};
    kernel->on_host = top_k;
  } else if (serves_autotuning(name)) {
    kernel->on_host = [](const u8*, u32) {};
  }
}

API CUresult cudaGetFuncBySymbol(CUfunction* function, const void* symbol) {
  Lock lock;
  *function = reinterpret_cast<CUfunction>(precompiled()[symbol]);
  return CUDA_SUCCESS;
}

API void* __cudaRegisterFatBinary(void* image) { return image; }
SUCCEEDS(__cudaRegisterFatBinaryEnd())
SUCCEEDS(__cudaUnregisterFatBinary())
SUCCEEDS(__cudaRegisterVar())

API CUresult cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
API CUresult cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
API CUresult cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
API CUresult cudaGetDevice(int* device) { return cuDeviceGet(device, 0); }
API CUresult cudaDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
API const char* cudaGetErrorString(int) { return fault_message(); }
SUCCEEDS(cudaSetDevice(int))
SUCCEEDS(cudaGetLastError())
SUCCEEDS(cudaPeekAtLastError())

// cuDNN can be opened, and nothing more.

API CUresult cudnnCreate(void** handle) {
  *handle = handle;
  return CUDA_SUCCESS;
}

API CUresult cudnnGetProperty(libraryPropertyType part, int* value) {
  *value = part == MAJOR_VERSION ? kCudnnMajor : part == MINOR_VERSION ? kCudnnMinor : 0;
  return CUDA_SUCCESS;
}

API size_t cudnnGetVersion() { return 10000 * kCudnnMajor + 100 * kCudnnMinor; }
API const char* cudnnGetErrorString(int) { return fault_message(); }
SUCCEEDS(cudnnDestroy())
SUCCEEDS(cudnnSetStream())

// NVML describes one card on PCIe 4.0 x16, without NVLink.

SUCCEEDS(nvmlInit())
SUCCEEDS(nvmlInit_v2())
SUCCEEDS(nvmlShutdown())
API int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
API int nvmlDeviceGetMigMode() { return kNvmlNotSupported; }
API const char* nvmlErrorString(int) { return "the simulator lacks this"; }

API CUresult nvmlSystemGetDriverVersion(char* version, unsigned size) {
  snprintf(version, size, "580.95.05");
  return CUDA_SUCCESS;
}

API CUresult nvmlDeviceGetHandleByIndex_v2(unsigned, void** handle) {
  *handle = handle;
  return CUDA_SUCCESS;
}

API CUresult nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) {
  return nvmlDeviceGetHandleByIndex_v2(0, handle);
}

API CUresult nvmlDeviceGetCurrPcieLinkGeneration(void*, unsigned* generation) {
  *generation = 4;
  return CUDA_SUCCESS;
}

API CUresult nvmlDeviceGetCurrPcieLinkWidth(void*, unsigned* width) {
  *width = 16;
  return CUDA_SUCCESS;
}

struct NvmlField {
  u32 id, scope;
  i64 timestamp, latency;
  int type, status;
  u64 value;
};

// XLA asks only for the number of NVLinks, so every field is zero.
API CUresult nvmlDeviceGetFieldValues(void*, int count, NvmlField* fields) {
  for (int n = 0; n < count; n++) fields[n] = {fields[n].id, fields[n].scope, 0, 0, kNvmlUnsigned};
  return CUDA_SUCCESS;
}

API CUresult nvmlDeviceGetNvLinkState(void*, unsigned, int* is_active) {
  *is_active = 0;
  return CUDA_SUCCESS;
}
