// The matrix products `mma` and `wgmma`, which compute d = a b + c.
//
// Both work on bands of eight rows of a and eight columns of b, widened to float32. Sums of the
// integer types are small enough to be exact in it.
#include "statement.h"
#include "vectors.h"

namespace {

constexpr int kDeepest = 64;

// Eight rows of a, or eight columns of b.
struct alignas(64) Band {
  float lines[8][kDeepest];
};

struct Shape {
  int rows = 0, columns = 0, depth = 0;
};

Shape shape_of(const Statement& s) {
  Shape shape;
  for (auto& word : s.words)
    sscanf(word.c_str(), "m%dn%dk%d", &shape.rows, &shape.columns, &shape.depth);
  return shape;
}

// Unpacks registers into bands, which take them in turn. A register holds 16 bytes of each of a
// band's lines, in four lanes for each line.
void read_registers(const Warp& warp, const std::vector<int>& registers, Type type, Band* bands,
                    int count) {
  int in_lane = 32 / type.bits;
  for (size_t n = 0; n < registers.size(); n++) {
    const u64* words = warp.in(registers[n]);
    Band& band = bands[count == 2 ? n % 2 : 0];
    int start = (count == 2 ? n / 2 : n) * 4 * in_lane;
    if (type.bits == 16) {
      alignas(64) u32 pairs[32];
      for (int lane = 0; lane < 32; lane++) pairs[lane] = words[lane];
      for (int line = 0; line < 8; line++)
        _mm256_store_ps(&band.lines[line][start], widen_eight(pairs + 4 * line, type.kind));
      continue;
    }
    for (int lane = 0; lane < 32; lane++)
      for (int k = 0; k < in_lane; k++)
        band.lines[lane / 4][start + lane % 4 * in_lane + k] =
            number_in(words[lane] >> k * type.bits, type);
  }
}

// Where a matrix of `wgmma` lies in shared memory.
class Descriptor {
 public:
  Descriptor(u64 word, bool is_transposed) : is_transposed_(is_transposed) {
    start_ = (word & 0x3fff) << 4;
    leading_ = (word >> 16 & 0x3fff) << 4;
    stride_ = (word >> 32 & 0x3fff) << 4;
    swizzle_ = word >> 62 ? 256 >> (word >> 62) : 0;
    width_bits_ = swizzle_ ? std::countr_zero(swizzle_) : 4;
    if (is_transposed && !swizzle_) std::swap(leading_, stride_);
  }

  // Reads the eight lines from `first` on. Only 16-bit types can be transposed.
  void read(Block& block, Type type, int first, int depth, Band& band) const {
    int in_piece = 16 / type.bytes();
    for (int k = 0; k < depth; k += in_piece) {
      if (is_transposed_) {
        Eight tile[8];
        for (int n = 0; n < 8; n++)
          tile[n] = widen_eight(piece(block, k + n, 2 * first), type.kind);
        transpose_tile(reinterpret_cast<float*>(tile), 8, &band.lines[0][k], kDeepest);
        continue;
      }
      for (int line = 0; line < 8; line++) {
        const u8* bytes = piece(block, first + line, k * type.bytes());
        if (type.bits == 16) _mm256_store_ps(&band.lines[line][k], widen_eight(bytes, type.kind));
        else widen_array(bytes, type, in_piece, &band.lines[line][k]);
      }
    }
  }

 private:
  // Returns 16 bytes of a row, as the matrix is stored.
  const u8* piece(Block& block, u32 row, u32 byte) const {
    u32 offset = (byte & ((1 << width_bits_) - 1)) + (row % 8 << width_bits_) +
                 (byte >> width_bits_) * leading_ + row / 8 * stride_;
    return block.at(swizzled(start_ + offset, swizzle_), 16);
  }

  u32 start_, leading_, stride_, swizzle_, width_bits_;
  bool is_transposed_;
};

// Multiplies `count` bands of a by one of b. Each product of two bands goes to two registers of d,
// which hold its even and its odd columns. Without c, the sums start from zero.
void multiply(Warp& warp, const Band* a, int count, const Band& b, int depth, Type type,
              const int* c, const int* d) {
  Eight b_rows[kDeepest];
  for (int k = 0; k < depth; k += 8)
    transpose_tile(&b.lines[0][k], kDeepest, reinterpret_cast<float*>(b_rows + k), 8);
  Lanes results[4];
  for (int band = 0; band < count; band++) {
    Eight sums[8] = {};
    for (int k = 0; k < depth; k++)
      for (int row = 0; row < 8; row++)
        sums[row] = _mm256_fmadd_ps(_mm256_set1_ps(a[band].lines[row][k]), b_rows[k], sums[row]);
    alignas(64) float products[64];
    for (int row = 0; row < 8; row++) _mm256_store_ps(products + 8 * row, sums[row]);
    static const Lanes zeros{};
    const u64* even = c ? warp.in(c[2 * band]) : zeros.data();
    const u64* odd = c ? warp.in(c[2 * band + 1]) : zeros.data();
    auto add = [&](u64 before, float product) -> u64 {
      return type.is_signed() ? u32(before) + int(product) : bits_of(f32(before) + product);
    };
    for (int lane = 0; lane < 32; lane++) {
      results[2 * band][lane] = add(even[lane], products[2 * lane]);
      results[2 * band + 1][lane] = add(odd[lane], products[2 * lane + 1]);
    }
  }
  for (int n = 0; n < 2 * count; n++) warp.set(d[n], results[n].data(), kAllLanes);
}

}  // namespace

Operation mma(const Statement& s) {
  Shape shape = shape_of(s);
  if (s.types.size() < 3 || s.types[0].bits != 32 || !s.has("row") || s.has_prefix("sp")) return {};
  if ((shape.rows == 8 && shape.depth == 4) || shape.depth > kDeepest) return {};
  return [=, bands = shape.rows / 8](Warp& warp, u32) {
    Band a[2], b;
    read_registers(warp, s.operands[1].registers, s.types[1], a, bands);
    read_registers(warp, s.operands[2].registers, s.types[2], &b, 1);
    multiply(warp, a, bands, b, shape.depth, s.types[0], s.operands[3].registers.data(),
             s.operands[0].registers.data());
    return true;
  };
}

// The product is done at once, so a missing `wgmma.wait_group` goes unseen.
Operation wgmma(const Statement& s) {
  if (!s.has("mma_async")) return do_nothing;
  Shape shape = shape_of(s);
  if (s.types[0].bits != 32 || s.has("sp") || shape.depth > kDeepest) return {};
  bool a_is_in_registers = s.operands[1].registers.size() > 1;
  int accumulates = s[3], a_sign = s[4], b_sign = s[5];
  int a_is_transposed = s[6], b_is_transposed = s[a_is_in_registers ? 6 : 7];
  return [=](Warp& warp, u32) {
    if (s.operands.size() > 4 && int(warp.in(a_sign)[0] * warp.in(b_sign)[0]) != 1)
      fault("the simulator lacks a negated wgmma");
    Band a[2], b;
    if (a_is_in_registers) {
      read_registers(warp, s.operands[1].registers, s.types[1], a, 2);
    } else {
      // Each of the four warps of a group takes 16 rows.
      Descriptor left(warp.in(s[1])[0], warp.in(a_is_transposed)[0]);
      for (int band = 0; band < 2; band++)
        left.read(*warp.block, s.types[1], warp.index % 4 * 16 + 8 * band, shape.depth, a[band]);
    }
    Descriptor right(warp.in(s[2])[0], warp.in(b_is_transposed)[0]);
    bool adds = warp.in(accumulates)[0] & 1;
    for (int column = 0; column < shape.columns; column += 8) {
      right.read(*warp.block, s.types[2], column, shape.depth, b);
      const int* d = &s.operands[0].registers[column / 2];
      multiply(warp, a, 2, b, shape.depth, s.types[0], adds ? d : nullptr, d);
    }
    return true;
  };
}
