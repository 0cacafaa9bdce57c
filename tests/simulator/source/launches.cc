// Loads modules and launches their kernels. The stand-in for ptxas passes PTX through, so that is
// what a module's image holds.
#include "driver.h"

namespace {

constexpr u32 kMostBlocksAcross = 65535;  // The limit of a grid's second and third axes.

// It is never destroyed, because XLA unloads modules while the process exits.
std::vector<Module*>& modules() {
  static auto& loaded = *new std::vector<Module*>;
  return loaded;
}

Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }
Module& module_of(CUmodule module) { return *reinterpret_cast<Module*>(module); }

void count_instructions_of(Module& module) {
  if (!setting("SIMULATOR_PROFILE")) return;
  for (auto& [name, kernel] : module.kernels) {
    if (!kernel->launches) continue;
    std::string prefix = name + ": ";
    add_to_count(prefix + "launches", std::exchange(kernel->launches, 0));
    add_to_count(prefix + "shared passes", std::exchange(kernel->shared_passes, 0));
    add_to_count(prefix + "ideal shared passes", std::exchange(kernel->ideal_shared_passes, 0));
    for (size_t n = 0; n < kernel->code.size(); n++)
      if (u64 times = std::exchange(kernel->code[n].executed, 0))
        add_to_count(prefix + kernel->listings[n].opcode, times);
  }
}

void dump(const char* ptx, const std::string& folder) {
  std::string path = folder + "/" + std::to_string(std::hash<std::string_view>()(ptx)) + ".ptx";
  FILE* file = fopen(path.c_str(), "w");
  if (!file) fault("cannot write %s, for SIMULATOR_DUMP", path.c_str());
  fputs(ptx, file);
  fclose(file);
}

void check_launch(const Kernel& kernel, Dimensions grid, u32 threads, u32 shared) {
  const char* name = kernel.name.c_str();
  if (shared > kernel.most_dynamic_shared)
    fault("an invalid launch of %s: %u bytes of shared memory, of %u", name, shared,
          kernel.most_dynamic_shared);
  if (!threads || threads > kernel.most_threads)
    fault("an invalid launch of %s: %u threads, of %u", name, threads, kernel.most_threads);
  if (!grid[0] || !grid[1] || !grid[2] || std::max(grid[1], grid[2]) > kMostBlocksAcross)
    fault("an invalid launch of %s: a grid of %u x %u x %u", name, grid[0], grid[1], grid[2]);
}

}  // namespace

void count_instructions() {
  for (Module* module : modules()) count_instructions_of(*module);
}

API CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  return attempt([&] {
    const char* ptx = static_cast<const char*>(image);
    if (!strstr(ptx, ".version")) fault("a module is not PTX. Was it compiled by the real ptxas?");
    if (const char* folder = getenv("SIMULATOR_DUMP")) dump(ptx, folder);
    Module* module = modules().emplace_back(new Module);
    parse(ptx, *module);
    *out = reinterpret_cast<CUmodule>(module);
    count("modules loaded");
  });
}

API CUresult cuModuleLoadFatBinary(CUmodule* out, const void* image) {
  return cuModuleLoadData(out, image);
}

API CUresult cuModuleLoadDataEx(CUmodule* out, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(out, image);
}

// The kernels stay without their code, so that launching one later is a fault and not a crash.
API CUresult cuModuleUnload(CUmodule handle) {
  Lock lock;
  Module& module = module_of(handle);
  count_instructions_of(module);
  std::erase(modules(), &module);
  for (auto& [name, kernel] : module.kernels) {
    kernel->code = std::vector<Instruction>();
    kernel->listings = std::vector<Listing>();
    kernel->constants = std::vector<Lanes>();
  }
  return CUDA_SUCCESS;
}

API CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto& kernels = module_of(module).kernels;
  if (!kernels.count(name)) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(kernels.at(name).get());
  return CUDA_SUCCESS;
}

API CUresult cuModuleGetGlobal(CUdeviceptr* start, size_t* size, CUmodule module,
                               const char* name) {
  auto& globals = module_of(module).globals;
  if (!globals.count(name)) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = globals.at(name).address;
  if (size) *size = globals.at(name).size;
  return CUDA_SUCCESS;
}

API CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  Kernel& kernel = kernel_of(function);
  if (u64(value) + kernel.shared_end - kSharedStart > u64(card().shared_kib) << 10)
    return CUDA_ERROR_INVALID_VALUE;
  kernel.most_dynamic_shared = value;
  return CUDA_SUCCESS;
}

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  const Kernel& kernel = kernel_of(function);
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *value = kernel.shared_end - kSharedStart;
      break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      *value = kernel.most_dynamic_shared;
      break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = kernel.most_threads;
      break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      *value = 32;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

SUCCEEDS(cuFuncSetCacheConfig(CUfunction, CUfunc_cache))

API CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int,
                                                                  size_t, unsigned) {
  *blocks = 1;
  return CUDA_SUCCESS;
}

Work launching(CUfunction function, Dimensions grid, Dimensions block, u32 shared, void** values) {
  Kernel& kernel = kernel_of(function);
  std::vector<u8> arguments;
  for (auto [offset, size] : kernel.parameters) {
    arguments.resize(offset + size);
    memcpy(&arguments[offset], *values++, size);
  }
  return [=, &kernel] {
    u32 threads = block[0] * block[1] * block[2];
    check_launch(kernel, grid, threads, shared);
    kernel.launches++;
    if (is_tracing())
      fprintf(stderr, "simulator:   %s <<<%u, %u, %u>>>\n", kernel.name.c_str(),
              grid[0] * grid[1] * grid[2], threads, shared);
    if (is_dry()) return;
    if (kernel.on_host) return kernel.on_host(arguments.data(), grid[0]);
    if (kernel.code.empty()) fault("the simulator has no PTX for %s", kernel.name.c_str());
    std::copy(arguments.begin(), arguments.end(), kernel.arguments);
    run_grid(kernel, grid, block, shared);
  };
}

API CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                            CUstream stream, void** values, void**) {
  Work work =
      launching(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, values);
  return submit(stream, "launches outside graphs", work);
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void** values,
                              void** extra) {
  for (unsigned n = 0; n < how->numAttrs; n++) {
    auto cluster = how->attrs[n].value.clusterDim;
    if (how->attrs[n].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION &&
        cluster.x * cluster.y * cluster.z > 1)
      return attempt([] { fault("the simulator lacks clusters of blocks"); });
  }
  return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                        how->blockDimY, how->blockDimZ, how->sharedMemBytes, how->hStream, values,
                        extra);
}
