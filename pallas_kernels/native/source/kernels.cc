// The library's entry points. pallas_kernels/native/build.py compiles this file.
#include <sys/mman.h>

#include "adapters.h"
#include "attention.h"
#include "delta_net.h"
#include "layers.h"
#include "matmul.h"
#include "quantised.h"
#include "sampler.h"
#include "self_check.h"

// Gives an array that nothing has written to, so the system commits its memory only as it is used.
static Error allocate(const Call& call) {
  REQUIRE(call.has(0, 1));
  const Array& cache = call.output(0);
  const int64_t value_bytes = cache.is(F32, kAny, kAny) ? 4 : unsigned_bytes(cache);
  REQUIRE(value_bytes);
#ifdef MADV_HUGEPAGE
  // Attention jumps between the cache's pages. With small system pages, each jump misses the TLB.
  constexpr int64_t kHuge = 2 << 20;
  const int64_t start = reinterpret_cast<uintptr_t>(cache.data), first = round_up(start, kHuge);
  const int64_t size = start + cache.dims[0] * cache.dims[1] * value_bytes - first;
  if (size >= kHuge) madvise(reinterpret_cast<void*>(first), size / kHuge * kHuge, MADV_HUGEPAGE);
#endif
  return nullptr;
}

#define EXPORT(kernel)                                                  \
  extern "C" XLA_FFI_Error* jaxllm_##kernel(XLA_FFI_CallFrame* frame) { \
    return handle(frame, kernel);                                       \
  }

EXPORT(add)
EXPORT(add_adapters)
EXPORT(allocate)
EXPORT(attend)
EXPORT(convolve)
EXPORT(cos_sin)
EXPORT(delta_rule)
EXPORT(gated)
EXPORT(matmul)
EXPORT(quantised_matmul)
EXPORT(rms_norm)
EXPORT(rotate_heads)
EXPORT(sample)
EXPORT(write_cache)

extern "C" int jaxllm_self_check() { return self_check(); }
