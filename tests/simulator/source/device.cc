// The cards that can be simulated, what each says about itself, and its one context.
#include "driver.h"

namespace {

// run.py lists the same ids.
constexpr Card kCards[] = {
    {"t4", "Tesla T4", 75, 40, 1024, 64, 4, 14912, 256, 5001},
    {"a100", "NVIDIA A100-SXM4-40GB", 80, 108, 2048, 163, 40, 40326, 5120, 1215},
    {"l4", "NVIDIA L4", 89, 58, 1536, 99, 48, 22563, 192, 6251},
    {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 2048, 227, 50, 81079, 5120, 2619},
    {"b200", "NVIDIA B200", 100, 148, 2048, 227, 126, 182630, 7680, 3996},
    {"rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188, 1536, 99, 128, 97250,
     512, 12481},
};
constexpr long kUsualMemoryMib = 2048;

thread_local std::vector<CUcontext> context_stack;

int attribute_of(const Card& card, CUdevice_attribute attribute) {
  int reserved_kib = card.sm >= 80 ? 1 : 0;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return card.sm / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return card.sm % 10;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return card.cores;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return card.threads_per_core;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return INT_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return card.shared_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return (card.shared_kib + reserved_kib) << 10;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
      return reserved_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return card.threads_per_core / 64;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return card.l2_mib << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1500000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return card.memory_mhz * 1000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return card.bus_bits;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

}  // namespace

const Card& card() {
  const char* id = getenv("SIMULATOR_CARD");
  for (const Card& each : kCards)
    if (id && !strcmp(each.id, id)) return each;
  fputs("simulator: SIMULATOR_CARD names no card. Start the process with run.py.\n", stderr);
  abort();
}

CUcontext only_context() {
  static char marker;
  return reinterpret_cast<CUcontext>(&marker);
}

SUCCEEDS(cuInit(unsigned))

API CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGet(CUdevice* device, int) {
  *device = 0;
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "%s", card().name);
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice) {
  snprintf(id, size, "0000:00:04.0");
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetUuid(CUuuid* id, CUdevice) {
  *id = {};
  return CUDA_SUCCESS;
}

API CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  *bytes = setting("SIMULATOR_MIB", is_dry() ? card().memory_mib : kUsualMemoryMib) << 20;
  return CUDA_SUCCESS;
}

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute_of(card(), attribute);
  return CUDA_SUCCESS;
}

API CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) {
  *can = 0;
  return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 0;
  return CUDA_SUCCESS;
}

API CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = only_context();
  return CUDA_SUCCESS;
}

SUCCEEDS(cuDevicePrimaryCtxSetFlags(CUdevice, unsigned))
SUCCEEDS(cuDevicePrimaryCtxRelease(CUdevice))

API CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

API CUresult cuCtxSetCurrent(CUcontext context) {
  context_stack.assign(1, context);
  return CUDA_SUCCESS;
}

API CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

API CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

API CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, 0); }

API CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}
