// The matrix products and triangular solves behind cuBLAS's functions. They check the bounds of
// each matrix.
#pragma once
#include <library_types.h>

#include "numbers.h"

// How a matrix, or each of a batch, lies in memory. cuBLASLt writes these fields as raw bytes.
struct Layout {
  cudaDataType type;
  u64 rows, columns;
  i64 leading;  // The distance between columns, or between rows if it is row-major.
  int batches = 1;
  i64 batch_stride = 0;
  int is_row_major = 0;

  i64 index(u64 row, u64 column) const {
    return is_row_major ? row * leading + column : column * leading + row;
  }
  Layout transposed() const {
    return {type, columns, rows, leading, batches, batch_stride, !is_row_major};
  }
};

struct Matrix {
  const void* start;
  Layout layout;
};

// The bits of cublasLtEpilogue_t.
enum Epilogue { kPlain = 1, kRelu = 2, kBias = 4, kGelu = 32, kKeepsInput = 128 };

// What cuBLASLt calls a matmul descriptor.
struct ProductOptions {
  cudaDataType scale_type;
  int transposes_a = 0, transposes_b = 0;
  int epilogue = kPlain;
  const void *bias = nullptr, *a_scale = nullptr, *b_scale = nullptr;
  // With kKeepsInput, the input of the activation is written here.
  void* kept = nullptr;
  i64 kept_leading = 0, kept_batch_stride = 0;
};

// Returns the number that a pointer of the host's points to.
double scalar_at(const void* pointer, cudaDataType type);

// Sets d to the epilogue of alpha a b + beta c.
void multiply(const ProductOptions& options, double alpha, Matrix a, Matrix b, double beta,
              Matrix c, Matrix d);

// Replaces b by the x for which a x = alpha b. Both are float32. It reads one triangle of a.
void solve_triangular(Matrix a, bool is_lower, bool has_unit_diagonal, float alpha, Matrix b);
