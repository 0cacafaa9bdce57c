// The functions of cuBLAS and cuBLASLt that XLA calls. linear_algebra.cc does their arithmetic.
//
// NVIDIA's headers for these are not in the wheels that the build needs, so their enums are here.
#include "driver.h"
#include "linear_algebra.h"

constexpr int kMajor = 13, kMinor = 2, kVersion = 10000 * kMajor + 100 * kMinor;
constexpr size_t kHeuristicResultBytes = 96;

enum Status { kSuccess = 0, kInvalidValue = 7, kExecutionFailed = 13 };
enum SideOfA : int { kLeft = 0, kRight = 1 };
enum Triangle : int { kLower = 0, kUpper = 1 };

enum LayoutAttribute : int { kType, kOrder, kRows, kColumns, kLeading, kBatches, kBatchStride };
enum ProductAttribute : int {
  kScaleType = 1,
  kTransposesA = 3,
  kTransposesB = 4,
  kEpilogue = 7,
  kBiasPointer = 8,
  kKeptPointer = 11,
  kKeptLeading = 12,
  kKeptBatchStride = 13,
  kAScalePointer = 17,
  kBScalePointer = 18,
};

struct Handle {
  CUstream stream = nullptr;
  int pointer_mode = 0, math_mode = 0;
};

namespace {

void* field_of(Layout& layout, LayoutAttribute attribute) {
  switch (attribute) {
    case kType:
      return &layout.type;
    case kOrder:
      return &layout.is_row_major;
    case kRows:
      return &layout.rows;
    case kColumns:
      return &layout.columns;
    case kLeading:
      return &layout.leading;
    case kBatches:
      return &layout.batches;
    case kBatchStride:
      return &layout.batch_stride;
  }
  attempt([&] { fault("the simulator lacks cuBLASLt's layout attribute %d", attribute); });
  return nullptr;
}

// Returns null for an attribute that is ignored.
void* field_of(ProductOptions& options, ProductAttribute attribute) {
  switch (attribute) {
    case kScaleType:
      return &options.scale_type;
    case kTransposesA:
      return &options.transposes_a;
    case kTransposesB:
      return &options.transposes_b;
    case kEpilogue:
      return &options.epilogue;
    case kBiasPointer:
      return &options.bias;
    case kKeptPointer:
      return &options.kept;
    case kKeptLeading:
      return &options.kept_leading;
    case kKeptBatchStride:
      return &options.kept_batch_stride;
    case kAScalePointer:
      return &options.a_scale;
    case kBScalePointer:
      return &options.b_scale;
  }
  return nullptr;
}

Status launch(CUstream stream, Work work) {
  return submit(stream, "launches outside graphs", std::move(work)) ? kExecutionFailed : kSuccess;
}

Status launch_product(CUstream stream, ProductOptions options, const void* alpha_pointer, Matrix a,
                      Matrix b, const void* beta_pointer, Matrix c, Matrix d) {
  double alpha, beta;
  CUresult failed = attempt([&] {
    alpha = scalar_at(alpha_pointer, options.scale_type);
    beta = scalar_at(beta_pointer, options.scale_type);
  });
  if (failed) return kExecutionFailed;
  return launch(stream, [=] {
    if (is_tracing())
      fprintf(stderr, "simulator:   cuBLAS %d x %lu x %lu x %lu, types %d to %d\n",
              d.layout.batches, d.layout.rows, d.layout.columns,
              options.transposes_a ? a.layout.rows : a.layout.columns, a.layout.type,
              d.layout.type);
    if (!is_dry()) multiply(options, alpha, a, b, beta, c, d);
  });
}

// The arguments that cuBLAS's single and batched triangular solves share.
struct Solve {
  SideOfA side;
  Triangle triangle;
  int transposes, has_unit_diagonal, rows, columns;
  float alpha;
  int a_leading, b_leading;

  void operator()(const void* a, const void* b) const {
    u64 size = side == kLeft ? rows : columns;
    Layout a_layout{CUDA_R_32F, size, size, a_leading};
    Layout b_layout{CUDA_R_32F, u64(rows), u64(columns), b_leading};
    // Transposing both sides of x a = b puts a on the left.
    bool turns_a = bool(transposes) != (side == kRight);
    solve_triangular({a, turns_a ? a_layout.transposed() : a_layout},
                     (triangle == kLower) != turns_a, has_unit_diagonal, alpha,
                     {b, side == kRight ? b_layout.transposed() : b_layout});
  }
};

}  // namespace

// Handles

API Status cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return kSuccess;
}

API Status cublasSetStream_v2(Handle* handle, CUstream stream) {
  handle->stream = stream;
  return kSuccess;
}

API Status cublasGetStream_v2(Handle* handle, CUstream* stream) {
  *stream = handle->stream;
  return kSuccess;
}

API Status cublasSetPointerMode_v2(Handle* handle, int mode) {
  handle->pointer_mode = mode;
  return kSuccess;
}

API Status cublasGetPointerMode_v2(Handle* handle, int* mode) {
  *mode = handle->pointer_mode;
  return kSuccess;
}

API Status cublasSetMathMode(Handle* handle, int mode) {
  handle->math_mode = mode;
  return kSuccess;
}

API Status cublasGetMathMode(Handle* handle, int* mode) {
  *mode = handle->math_mode;
  return kSuccess;
}

API Status cublasGetVersion_v2(Handle*, int* version) {
  *version = kVersion;
  return kSuccess;
}

API Status cublasGetProperty(libraryPropertyType part, int* value) {
  *value = part == MAJOR_VERSION ? kMajor : part == MINOR_VERSION ? kMinor : 0;
  return kSuccess;
}

API const char* cublasGetStatusString(int) { return fault_message(); }
SUCCEEDS(cublasDestroy_v2())
SUCCEEDS(cublasSetWorkspace_v2())

// Products

API Status cublasGemmStridedBatchedEx(Handle* handle, int transposes_a, int transposes_b, int m,
                                      int n, int k, const void* alpha, const void* a,
                                      cudaDataType a_type, int a_leading, i64 a_stride,
                                      const void* b, cudaDataType b_type, int b_leading,
                                      i64 b_stride, const void* beta, void* c, cudaDataType c_type,
                                      int c_leading, i64 c_stride, int batches) {
  Layout a_layout{a_type,  u64(transposes_a ? k : m), u64(transposes_a ? m : k), a_leading, batches,
                  a_stride};
  Layout b_layout{b_type,  u64(transposes_b ? n : k), u64(transposes_b ? k : n), b_leading, batches,
                  b_stride};
  Matrix result{c, {c_type, u64(m), u64(n), c_leading, batches, c_stride}};
  ProductOptions options{c_type == CUDA_R_32I ? CUDA_R_32I : CUDA_R_32F, transposes_a,
                         transposes_b};
  return launch_product(handle->stream, options, alpha, {a, a_layout}, {b, b_layout}, beta, result,
                        result);
}

API Status cublasGemmEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k,
                        const void* alpha, const void* a, cudaDataType a_type, int a_leading,
                        const void* b, cudaDataType b_type, int b_leading, const void* beta,
                        void* c, cudaDataType c_type, int c_leading) {
  return cublasGemmStridedBatchedEx(handle, transposes_a, transposes_b, m, n, k, alpha, a, a_type,
                                    a_leading, 0, b, b_type, b_leading, 0, beta, c, c_type,
                                    c_leading, 0, 1);
}

// Triangular solves

API Status cublasStrsm_v2(Handle* handle, SideOfA side, Triangle triangle, int transposes,
                          int has_unit_diagonal, int m, int n, const float* alpha, const float* a,
                          int a_leading, float* b, int b_leading) {
  Solve solve{side, triangle, transposes, has_unit_diagonal, m, n, *alpha, a_leading, b_leading};
  return launch(handle->stream, [=] {
    if (!is_dry()) solve(a, b);
  });
}

API Status cublasStrsmBatched(Handle* handle, SideOfA side, Triangle triangle, int transposes,
                              int has_unit_diagonal, int m, int n, const float* alpha,
                              const float* const* a, int a_leading, float* const* b, int b_leading,
                              int batches) {
  Solve solve{side, triangle, transposes, has_unit_diagonal, m, n, *alpha, a_leading, b_leading};
  return launch(handle->stream, [=] {
    if (is_dry() || !batches) return;
    global_at(u64(a), batches * sizeof *a);
    global_at(u64(b), batches * sizeof *b);
    for (int batch = 0; batch < batches; batch++) solve(a[batch], b[batch]);
  });
}

// cuBLASLt

API Status cublasLtCreate(void** handle) {
  *handle = handle;
  return kSuccess;
}

API Status cublasLtGetProperty(libraryPropertyType part, int* value) {
  return cublasGetProperty(part, value);
}
API size_t cublasLtGetVersion() { return kVersion; }
API Status cublasLtMatmulPreferenceCreate(void** preference) { return cublasLtCreate(preference); }
SUCCEEDS(cublasLtDestroy())
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute())
SUCCEEDS(cublasLtMatmulPreferenceDestroy())

API Status cublasLtMatrixLayoutCreate(Layout** layout, cudaDataType type, u64 rows, u64 columns,
                                      i64 leading) {
  *layout = new Layout{type, rows, columns, leading};
  return kSuccess;
}

API Status cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return kSuccess;
}

API Status cublasLtMatrixLayoutSetAttribute(Layout* layout, LayoutAttribute attribute,
                                            const void* value, size_t size) {
  void* field = field_of(*layout, attribute);
  if (!field) return kInvalidValue;
  memcpy(field, value, size);
  return kSuccess;
}

API Status cublasLtMatrixLayoutGetAttribute(Layout* layout, LayoutAttribute attribute, void* value,
                                            size_t size) {
  void* field = field_of(*layout, attribute);
  if (!field) return kInvalidValue;
  memcpy(value, field, size);
  return kSuccess;
}

API Status cublasLtMatmulDescCreate(ProductOptions** options, int, cudaDataType scale_type) {
  *options = new ProductOptions{scale_type};
  return kSuccess;
}

API Status cublasLtMatmulDescDestroy(ProductOptions* options) {
  delete options;
  return kSuccess;
}

API Status cublasLtMatmulDescSetAttribute(ProductOptions* options, ProductAttribute attribute,
                                          const void* value, size_t size) {
  if (void* field = field_of(*options, attribute)) memcpy(field, value, size);
  return kSuccess;
}

API Status cublasLtMatmulDescGetAttribute(ProductOptions* options, ProductAttribute attribute,
                                          void* value, size_t size) {
  if (void* field = field_of(*options, attribute)) memcpy(value, field, size);
  else memset(value, 0, size);
  return kSuccess;
}

// There are two algorithms, so that an autotuner has something to time. They are the same, and
// need no workspace.
API Status cublasLtMatmulAlgoGetHeuristic(void*, ProductOptions*, Layout*, Layout*, Layout*,
                                          Layout*, void*, int wanted, void* results, int* found) {
  *found = std::min(wanted, 2);
  memset(results, 0, *found * kHeuristicResultBytes);
  return kSuccess;
}

API Status cublasLtMatmulAlgoConfigGetAttribute(const void*, int, void* value, size_t size,
                                                size_t* written) {
  if (value) memset(value, 0, size);
  if (written) *written = size;
  return kSuccess;
}

API Status cublasLtMatmulAlgoCapGetAttribute(const void* algorithm, int attribute, void* value,
                                             size_t size, size_t* written) {
  return cublasLtMatmulAlgoConfigGetAttribute(algorithm, attribute, value, size, written);
}

SUCCEEDS(cublasLtMatmulAlgoInit())
SUCCEEDS(cublasLtMatmulAlgoConfigSetAttribute())

API Status cublasLtMatmulAlgoCheck(void*, ProductOptions*, Layout*, Layout*, Layout*, Layout*,
                                   const void*, void* result) {
  memset(result, 0, kHeuristicResultBytes);
  return kSuccess;
}

API Status cublasLtMatmul(void*, ProductOptions* options, const void* alpha, const void* a,
                          Layout* a_layout, const void* b, Layout* b_layout, const void* beta,
                          const void* c, Layout* c_layout, void* d, Layout* d_layout, void*, void*,
                          size_t, CUstream stream) {
  return launch_product(stream, *options, alpha, {a, *a_layout}, {b, *b_layout}, beta,
                        {c, *c_layout}, {d, *d_layout});
}
