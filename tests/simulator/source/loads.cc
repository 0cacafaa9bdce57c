// Loads, stores and atomics, and the instructions that move 8 x 8 matrices. Every lane's address is
// checked for its alignment and its bounds.
#include <immintrin.h>

#include "statement.h"

namespace {

const bool profiles = setting("SIMULATOR_PROFILE");

// How the addresses of a warp's lanes are related.
enum class Pattern { kScattered, kSame, kConsecutive };

// Checks the lanes' addresses, and writes the host's pointer for each. If the lowest and highest
// are in one allocation then all are, which saves checking them one by one.
Pattern locate(Warp& warp, Space space, const Operand& place, u32 size, u32 lanes,
               Lanes& pointers) {
  const u64* bases = warp.in(place.registers[0]);
  u64 kept = space == Space::kShared ? UINT32_MAX : UINT64_MAX, offset = place.offset;
  u64 first = (bases[std::countr_zero(lanes)] + offset) & kept;
  u64 lowest = first, highest = first, all_bits = 0, gaps = 0;
  for (u64 lane = 0; lane < 32; lane++) {
    u64 active = -(u64(lanes) >> lane & 1);
    u64 address = ((bases[lane] + offset) & kept & active) | (first & ~active);
    pointers[lane] = address;
    lowest = std::min(lowest, address);
    highest = std::max(highest, address);
    all_bits |= address;
    gaps |= address ^ (first + lane * size);
  }
  bool is_legal = false;
  if (space == Space::kShared) {
    is_legal = warp.block->holds(lowest, highest - lowest + size);
    for (u64& pointer : pointers) pointer += u64(warp.block->shared.data());
  } else if (space != Space::kLocal) {
    is_legal = extent_around(lowest).holds(highest, size);
  }
  if (is_legal && !(all_bits & (size - 1)))
    return lowest == highest ? Pattern::kSame : gaps ? Pattern::kScattered : Pattern::kConsecutive;
  for (int lane : LanesIn{lanes})
    pointers[lane] = u64(warp.at(space, place.address(warp, lane), size, lane));
  return Pattern::kScattered;
}

// Loads `kCount` consecutive words for each lane. A signed word is extended with its sign.
template <class Word, int kCount>
void load(Warp& warp, const int* targets, const Lanes& pointers, Pattern pattern, u32 lanes) {
  const Word* first = reinterpret_cast<const Word*>(pointers[0]);
  u64* __restrict words[kCount];
  for (int n = 0; n < kCount; n++) words[n] = warp.out(targets[n]);
  if (lanes == kAllLanes && pattern == Pattern::kSame) {
    for (int n = 0; n < kCount; n++) std::fill_n(words[n], 32, u64(first[n]));
  } else if (pattern == Pattern::kConsecutive) {
#pragma GCC ivdep
    for (int lane = 0; lane < 32; lane++)
      for (int n = 0; n < kCount; n++) words[n][lane] = first[lane * kCount + n];
  } else {
    for (int lane : LanesIn{lanes}) {
      const Word* from = reinterpret_cast<const Word*>(pointers[lane]);
      for (int n = 0; n < kCount; n++) words[n][lane] = from[n];
    }
  }
}

template <class Word, int kCount>
void store(Warp& warp, const int* sources, const Lanes& pointers, Pattern pattern, u32 lanes) {
  const u64* words[kCount];
  for (int n = 0; n < kCount; n++) words[n] = warp.in(sources[n]);
  if (pattern == Pattern::kConsecutive) {
    Word* first = reinterpret_cast<Word*>(pointers[0]);
#pragma GCC ivdep
    for (int lane = 0; lane < 32; lane++)
      for (int n = 0; n < kCount; n++) first[lane * kCount + n] = words[n][lane];
  } else {
    for (int lane : LanesIn{lanes}) {
      Word* to = reinterpret_cast<Word*>(pointers[lane]);
      for (int n = 0; n < kCount; n++) to[n] = words[n][lane];
    }
  }
}

using Transfer = void (*)(Warp&, const int*, const Lanes&, Pattern, u32);

template <class Word, int kCount> Transfer transfer_of(bool loads, bool is_signed) {
  if (!loads) return store<Word, kCount>;
  return is_signed ? load<std::make_signed_t<Word>, kCount> : load<Word, kCount>;
}

template <class Word> Transfer transfer_of(bool loads, bool is_signed, size_t count) {
  if (count == 1) return transfer_of<Word, 1>(loads, is_signed);
  if (count == 2) return transfer_of<Word, 2>(loads, is_signed);
  return count == 4 ? transfer_of<Word, 4>(loads, is_signed) : nullptr;
}

Transfer transfer_of(bool loads, Type type, size_t count) {
  switch (type.bytes()) {
    case 1:
      return transfer_of<u8>(loads, type.is_signed(), count);
    case 2:
      return transfer_of<u16>(loads, type.is_signed(), count);
    case 4:
      return transfer_of<u32>(loads, type.is_signed(), count);
    case 8:
      return transfer_of<u64>(loads, false, count);
    default:
      return nullptr;
  }
}

enum class Update { kUnknown = -1, kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kCompareAndSwap };

u64 updated(Update update, Type type, u64 old, u64 b, u64 c) {
  if (type.is_float()) {
    u64 sums = 0;
    for (int shift = 0; shift < 16 * type.count; shift += 16)
      sums |= encode(decode(old >> shift, type.kind) + decode(b >> shift, type.kind), type.kind)
              << shift;
    return sums;
  }
  switch (update) {
    case Update::kAdd:
      return old + b;
    case Update::kMin:
      return type.rank(old) < type.rank(b) ? old : b;
    case Update::kMax:
      return type.rank(old) < type.rank(b) ? b : old;
    case Update::kAnd:
      return old & b;
    case Update::kOr:
      return old | b;
    case Update::kXor:
      return old ^ b;
    case Update::kCompareAndSwap:
      return type.rank(old) == type.rank(b) ? c : old;
    default:
      return b;
  }
}

// An 8 x 8 matrix of 16-bit numbers. In a register, lane n holds its nth pair of numbers.
struct Matrix {
  __m128i rows[8];

  void read(const u64* words) {
    for (int lane = 0; lane < 32; lane++) reinterpret_cast<u32*>(rows)[lane] = words[lane];
  }
  void write(u64* words) const {
    for (int n = 0; n < 8; n++)
      _mm256_store_si256(reinterpret_cast<__m256i*>(words) + n, _mm256_cvtepu32_epi64(rows[n]));
  }
  // Interleaving the top and bottom halves three times transposes it.
  void transpose() {
    for (int round = 0; round < 3; round++) {
      Matrix old = *this;
      for (int n = 0; n < 4; n++) {
        rows[2 * n] = _mm_unpacklo_epi16(old.rows[n], old.rows[n + 4]);
        rows[2 * n + 1] = _mm_unpackhi_epi16(old.rows[n], old.rows[n + 4]);
      }
    }
  }
};

}  // namespace

void count_bank_passes(Warp& warp, const Operand& place, u32 lanes, u32 size) {
  if (!profiles) return;
  u32 together = std::min(128 / size, 32u);  // This many lanes can be served in one pass.
  for (u32 first = 0; first < 32; first += together) {
    std::vector<u32> banks[32];
    size_t passes = 0;
    for (int lane : LanesIn{lanes & u32((1ull << together) - 1) << first}) {
      u32 word = u32(place.address(warp, lane)) / 4;
      std::vector<u32>& bank = banks[word % 32];
      if (!std::count(bank.begin(), bank.end(), word)) bank.push_back(word);
      passes = std::max(passes, bank.size());
    }
    warp.kernel->shared_passes += passes;
    warp.kernel->ideal_shared_passes += passes > 0;
  }
}

Operation load_or_store(const Statement& s) {
  bool loads = !s.is("st");
  Operand place = s.operands[loads ? 1 : 0];
  std::vector<int> values = s.operands[loads ? 0 : 1].registers;
  Transfer transfer = transfer_of(loads, s.types[0], values.size());
  if (!transfer || s.has("async")) return {};
  u32 size = s.types[0].bytes() * values.size();
  return [=, space = s.space()](Warp& warp, u32 lanes) {
    if (space == Space::kShared) count_bank_passes(warp, place, lanes, size);
    Lanes pointers;
    Pattern pattern = locate(warp, space, place, size, lanes, pointers);
    transfer(warp, values.data(), pointers, pattern, lanes);
    return true;
  };
}

Operation atomic(const Statement& s) {
  Update update = Update(s.which({"add", "min", "max", "and", "or", "xor", "exch", "cas"}));
  Type type = s.types[0];
  if (update == Update::kUnknown || s.has("async") || type.bytes() > 8) return {};
  if (type.is_float() && update != Update::kAdd) return {};
  bool returns_old = s.is("atom");
  Operand place = s.operands[returns_old ? 1 : 0];
  std::vector<int> values = s.operands[returns_old ? 2 : 1].registers;
  return [=, space = s.space(), size = type.bytes()](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes}) {
      for (size_t n = 0; n < values.size(); n++) {
        u8* at = warp.at(space, place.address(warp, lane) + n * size, size, lane);
        u64 old = 0;
        memcpy(&old, at, size);
        u64 result = updated(update, type, old, warp.in(values[n])[lane], warp.in(s[3])[lane]);
        memcpy(at, &result, size);
        if (returns_old) warp.out(s.operands[0].registers[n])[lane] = old;
      }
    }
    return true;
  };
}

Operation move_matrices(const Statement& s) {
  if (!s.has("m8n8")) return {};
  if (s.is("movmatrix")) {
    return [to = s[0], from = s[1]](Warp& warp, u32) {
      Matrix matrix;
      matrix.read(warp.in(from));
      matrix.transpose();
      matrix.write(warp.out(to));
      return true;
    };
  }
  bool loads = s.is("ldmatrix"), transposes = s.has("trans");
  Operand place = s.operands[loads ? 1 : 0];
  std::vector<int> values = s.operands[loads ? 0 : 1].registers;
  u32 rows = (1ull << 8 * values.size()) - 1;  // Each of these lanes has the address of one row.
  return [=, space = s.space()](Warp& warp, u32) {
    count_bank_passes(warp, place, rows, 16);
    Lanes pointers;
    locate(warp, space, place, 16, rows, pointers);
    for (size_t n = 0; n < values.size(); n++) {
      Matrix matrix;
      if (loads) {
        for (int row = 0; row < 8; row++)
          matrix.rows[row] = _mm_loadu_si128((__m128i*)pointers[8 * n + row]);
        if (transposes) matrix.transpose();
        matrix.write(warp.out(values[n]));
      } else {
        matrix.read(warp.in(values[n]));
        if (transposes) matrix.transpose();
        for (int row = 0; row < 8; row++)
          _mm_storeu_si128((__m128i*)pointers[8 * n + row], matrix.rows[row]);
      }
    }
    return true;
  };
}
