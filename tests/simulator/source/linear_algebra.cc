// Matrix products and triangular solves.
//
// A product widens its operands to float32, and makes its result in strips of 32 rows. The order of
// each sum depends only on its length, unlike on a card.
#include "linear_algebra.h"

#include "memory.h"
#include "vectors.h"

namespace {

#ifdef __AVX512F__
constexpr int kVectorFloats = 16;
#else
constexpr int kVectorFloats = 8;
#endif
typedef float Vector __attribute__((vector_size(4 * kVectorFloats), aligned(4)));

constexpr u64 kStripRows = 32, kStripVectors = kStripRows / kVectorFloats;
constexpr u64 kTileColumns = 8 / kStripVectors;  // A tile's sums then take eight registers.
constexpr u64 kRunDepth =
    256;  // Runs of this many terms are summed in float32, which keeps int8 exact.

Type type_of(cudaDataType type) {
  switch (type) {
    case CUDA_R_32F:
      return {Kind::kF32, 32};
    case CUDA_R_16F:
      return {Kind::kF16, 16};
    case CUDA_R_16BF:
      return {Kind::kBF16, 16};
    case CUDA_R_8F_E4M3:
      return {Kind::kE4M3, 8};
    case CUDA_R_8F_E5M2:
      return {Kind::kE5M2, 8};
    case CUDA_R_8I:
      return {Kind::kSigned, 8};
    case CUDA_R_32I:
      return {Kind::kSigned, 32};
    default:
      fault("the simulator's cuBLAS lacks cudaDataType %d", type);
  }
}

u64 round_up(u64 size, u64 step) { return (size + step - 1) / step * step; }

// One matrix of a batch, whose bounds have been checked.
struct View {
  View(Matrix matrix, int batch) : layout(matrix.layout), type(type_of(layout.type)) {
    u64 address = u64(matrix.start) + batch * layout.batch_stride * type.bytes();
    u64 elements = layout.index(layout.rows - 1, layout.columns - 1) + 1;
    start = layout.rows && layout.columns ? global_at(address, elements * type.bytes()) : nullptr;
  }
  u8* at(u64 row, u64 column) const { return start + layout.index(row, column) * type.bytes(); }

  Layout layout;
  Type type;
  u8* start;
};

// Widens `count` rows from `first` on, so that each column of them starts `stride` floats after the
// last. `to` must have room for the rows and the columns, both rounded up to eight.
void widen_rows(const View& matrix, u64 first, u64 count, float* to, u64 stride) {
  u64 columns = matrix.layout.columns;
  if (!matrix.layout.is_row_major) {
    for (u64 column = 0; column < columns; column++)
      widen_array(matrix.at(first, column), matrix.type, count, to + column * stride);
    return;
  }
  float lines[8][kRunDepth] = {};
  for (u64 row = 0; row < count; row += 8) {
    for (u64 column = 0; column < columns; column += kRunDepth) {
      u64 width = std::min(kRunDepth, columns - column);
      for (u64 n = 0; n < 8 && row + n < count; n++)
        widen_array(matrix.at(first + row + n, column), matrix.type, width, lines[n]);
      for (u64 n = 0; n < width; n += 8)
        transpose_tile(&lines[0][n], kRunDepth, to + (column + n) * stride + row, stride);
    }
  }
}

using Tile = double[kTileColumns][kStripRows];

// Adds the product of a strip of a and a few columns of b to a tile.
void add_product(const float* strip, const float* columns, u64 column_stride, u64 depth,
                 Tile& tile) {
  for (u64 start = 0; start < depth; start += kRunDepth) {
    Vector sums[kTileColumns][kStripVectors] = {};
    for (u64 k = start; k < std::min(depth, start + kRunDepth); k++) {
      const Vector* rows = reinterpret_cast<const Vector*>(strip + k * kStripRows);
      for (u64 column = 0; column < kTileColumns; column++)
        for (u64 n = 0; n < kStripVectors; n++)
          sums[column][n] += rows[n] * columns[column * column_stride + k];
    }
    float run[kTileColumns][kStripRows];
    for (u64 column = 0; column < kTileColumns; column++)
      for (u64 n = 0; n < kStripVectors; n++)
        reinterpret_cast<Vector*>(run[column])[n] = sums[column][n];
    for (u64 column = 0; column < kTileColumns; column++)
      for (u64 row = 0; row < kStripRows; row++) tile[column][row] += run[column][row];
  }
}

// Writes the values of one column of a strip.
void write_column(const double* values, const View& to, u64 first, u64 count, u64 column) {
  u64 words[kStripRows];
  if (to.type.is_float()) {
    float floats[kStripRows];
    std::copy_n(values, kStripRows, floats);
    narrow_lanes(floats, to.type.kind, words);
  } else {
    for (u64 n = 0; n < count; n++) words[n] = i64(values[n]);
  }
  for (u64 n = 0; n < count; n++) {
    u8* at = to.at(first + n, column);
    if (to.type.bits == 32) *reinterpret_cast<u32*>(at) = words[n];
    else if (to.type.bits == 16) *reinterpret_cast<u16*>(at) = words[n];
    else *at = words[n];
  }
}

double gelu(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
}

double scale_at(const void* pointer) {
  return pointer ? *reinterpret_cast<float*>(global_at(u64(pointer), sizeof(float))) : 1;
}

// Turns the sums of one product of a batch into its result.
class Finisher {
 public:
  Finisher(const ProductOptions& options, double alpha, double beta, Matrix c, Matrix d, int batch)
      : epilogue_(options.epilogue),
        scale_(alpha * scale_at(options.a_scale) * scale_at(options.b_scale)),
        beta_(beta),
        d_(d, batch),
        c_(beta ? c : d, batch),
        bias_(d_),
        kept_(d_) {
    const Layout& out = d.layout;
    if (epilogue_ & kBias) bias_ = View({options.bias, {out.type, out.rows, 1, 0}}, 0);
    if (epilogue_ & kKeepsInput) {
      Layout layout{out.type,    out.rows,
                    out.columns, options.kept_leading,
                    out.batches, options.kept_batch_stride};
      kept_ = View({options.kept, layout}, batch);
    }
  }

  void finish(double* values, u64 first, u64 count, u64 column) const {
    for (u64 n = 0; n < count; n++) values[n] *= scale_;
    if (beta_)
      for (u64 n = 0; n < count; n++)
        values[n] += beta_ * scalar_at(c_.at(first + n, column), c_.layout.type);
    if (epilogue_ & kBias)
      for (u64 n = 0; n < count; n++)
        values[n] += scalar_at(bias_.at(first + n, 0), bias_.layout.type);
    if (epilogue_ & kKeepsInput) write_column(values, kept_, first, count, column);
    if (epilogue_ & kGelu)
      for (u64 n = 0; n < count; n++) values[n] = gelu(values[n]);
    if (epilogue_ & kRelu)
      for (u64 n = 0; n < count; n++) values[n] = std::max(values[n], 0.0);
    write_column(values, d_, first, count, column);
  }

 private:
  int epilogue_;
  double scale_, beta_;
  View d_, c_, bias_, kept_;
};

}  // namespace

double scalar_at(const void* pointer, cudaDataType data_type) {
  Type type = type_of(data_type);
  u64 word = 0;
  memcpy(&word, pointer, type.bytes());
  return number_in(word, type);
}

void multiply(const ProductOptions& options, double alpha, Matrix a, Matrix b, double beta,
              Matrix c, Matrix d) {
  bool is_known = !(options.epilogue & ~(kPlain | kRelu | kBias | kGelu | kKeepsInput));
  if (!is_known || (options.epilogue & kRelu && options.epilogue & kKeepsInput))
    fault("the simulator lacks cuBLASLt's epilogue %d", options.epilogue);
  if (options.transposes_a) a.layout = a.layout.transposed();
  if (options.transposes_b) b.layout = b.layout.transposed();
  u64 rows = d.layout.rows, columns = d.layout.columns, depth = a.layout.columns;
  u64 padded_depth = round_up(depth, 8) + 16;  // The extra keeps columns in different cache sets.
  std::vector<float> strip(padded_depth * kStripRows), right(padded_depth * round_up(columns, 8));
  for (int batch = 0; batch < d.layout.batches; batch++) {
    View left(a, batch);
    Finisher finisher(options, alpha, beta, c, d, batch);
    widen_rows(View(b, batch), 0, depth, right.data(), padded_depth);
    for (u64 first = 0; first < rows; first += kStripRows) {
      u64 count = std::min(kStripRows, rows - first);
      widen_rows(left, first, count, strip.data(), kStripRows);
      for (u64 column = 0; column < columns; column += kTileColumns) {
        Tile tile = {};
        add_product(strip.data(), right.data() + column * padded_depth, padded_depth, depth, tile);
        for (u64 n = 0; n < kTileColumns && column + n < columns; n++)
          finisher.finish(tile[n], first, count, column + n);
      }
    }
  }
}

void solve_triangular(Matrix a, bool is_lower, bool has_unit_diagonal, float alpha, Matrix b) {
  View triangle(a, 0), sides(b, 0);
  auto number = [](const View& matrix, u64 row, u64 column) -> float& {
    return *reinterpret_cast<float*>(matrix.at(row, column));
  };
  u64 size = a.layout.rows;
  for (u64 column = 0; column < b.layout.columns; column++) {
    for (u64 step = 0; step < size; step++) {
      u64 row = is_lower ? step : size - 1 - step;
      u64 first_known = is_lower ? 0 : row + 1;
      double rest = double(alpha) * number(sides, row, column);
      for (u64 k = first_known; k < first_known + step; k++)
        rest -= double(number(triangle, row, k)) * number(sides, k, column);
      number(sides, row, column) = has_unit_diagonal ? rest : rest / number(triangle, row, row);
    }
  }
}
