// Vectors of the processor's width, through the compiler's extensions, and the stored types.
// All that names an instruction set is in this file.
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

// A tile of kRows x 2 vectors of sums fills most of the registers. The tests set LANES to run
// another processor's shapes here.
#if defined(LANES)
constexpr int kLanes = LANES, kRows = LANES == 16 ? 12 : 6;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 12;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRows = 12;
#else
constexpr int kLanes = 4, kRows = 6;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Octets __attribute__((vector_size(4 * kLanes)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};

constexpr float kInfinity = __builtin_inff();
constexpr int kCacheLine = 64;

template <class T> INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T max(T a, T b) { return a < b ? b : a; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V> INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V> INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

// Loads at most `bytes` bytes. The rest of the vector is `fill`.
template <class V> INLINE V load_part(const void* from, int64_t bytes, V fill = V{}) {
  if (bytes >= int64_t(sizeof(V))) return load<V>(from);
  V part = fill;
  memcpy(&part, from, bytes);
  return part;
}

template <class V> INLINE void store_part(void* to, int64_t bytes, V v) {
  if (bytes >= int64_t(sizeof v)) return store(to, v);
  V part = v;
  memcpy(to, &part, bytes);
}

// Asks for memory that will be needed soon. This is no read, so the address may be any.
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// The same for memory that is needed later, and would crowd the first cache until then.
INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

INLINE Floats splat(float x) { return x - Floats{}; }

// Makes the list 0, 1, ... kLanes - 1 for templates that compute something for each lane.
template <int... I> struct Lanes {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> {
  using List = Lanes<I...>;
};
constexpr CountTo<kLanes>::List kEachLane;

template <int... I> INLINE Ints lane_numbers(Lanes<I...>) { return Ints{I...}; }

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, int... I> INLINE V shuffle(V a, V b, Lanes<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(I)...});
#endif
}

// Alternates runs of `Run` lanes from a and b, taken from the low or high half of each group.
// Groups have at least four lanes, because x86 is quickest at shuffles of that kind.
template <int Run, int High> struct Zip {
  static constexpr int kGroup = Run < 2 ? 4 : 2 * Run;
  static constexpr int at(int i) {
    int run = i % kGroup / Run;
    return run % 2 * kLanes + i / kGroup * kGroup + High * kGroup / 2 + run / 2 * Run + i % Run;
  }
};

template <int Run = 1> INLINE void transpose(Floats (&v)[kLanes]) {
  if constexpr (Run < kLanes) {
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Run) continue;
      const Floats a = v[i], b = v[i + Run];
      v[i] = shuffle<Zip<Run, 0>>(a, b, kEachLane);
      v[i + Run] = shuffle<Zip<Run, 1>>(a, b, kEachLane);
    }
    transpose<2 * Run>(v);
  } else {
    // The first two rounds leave the middle two of every four vectors exchanged.
    UNROLL for (int i = 1; i < kLanes; i += 4) {
      const Floats second = v[i];
      v[i] = v[i + 1], v[i + 1] = second;
    }
  }
}

// Makes words of the low or the high half of the 16-bit values in a, each with its like in b.
template <int High> struct Pair {
  static constexpr int at(int i) { return i % 2 * 2 * kLanes + High * kLanes + i / 2; }

  INLINE Floats of(Shorts a, Shorts b) {
    return (Floats)shuffle<Pair>(a, b, CountTo<2 * kLanes>::List{});
  }
};

template <int Distance> struct Exchange {
  static constexpr int at(int i) { return i ^ Distance; }
};

template <int Distance = kLanes / 2> INLINE float sum_lanes(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return sum_lanes<Distance / 2>(v + shuffle<Exchange<Distance>>(v, v, kEachLane));
}

// A NaN may be overlooked.
template <int Distance = kLanes / 2> INLINE float max_lanes(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return max_lanes<Distance / 2>(max(v, shuffle<Exchange<Distance>>(v, v, kEachLane)));
}

// Returns e^x for x <= 0, within two roundings. It is exactly 1 at 0, 0 below -87, and keeps NaN.
INLINE Floats exp_negative(Floats x) {
  const float kRounder = 0x1.8p23f + 127;  // Adding it leaves an exponent's bits in the lowest.
  const Floats shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // The two sum to ln 2.
  Floats series = r * (1.f / 5040) + 1.f / 720;
  const float factorials[] = {120, 24, 6, 2, 1, 1};
  UNROLL for (float factorial : factorials) { series = series * r + 1 / factorial; }
  return x < -87.f ? Floats{} : series * (Floats)((Bits)shifted << 23);
}

INLINE Floats tanh_lanes(Floats x) {
  const Floats size = max(x, -x), decay = exp_negative(-2 * size), far = (1 - decay) / (1 + decay);
  // Near zero that difference loses digits, so the Taylor series takes over.
  const Floats s = x * x;
  const Floats near =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return size < 0.25f ? near : x < 0 ? -far : far;
}

// GCC splits these conversions into halves, where x86 has one instruction for each.
#if !defined(LANES) && defined(__AVX2__) && (!defined(__AVX512F__) || defined(__AVX512BW__))
#define X86_INSTRUCTIONS
#define CONVERT(instruction, Result, from)                 \
  ({                                                       \
    Result result;                                         \
    asm(instruction " %1, %0" : "=v"(result) : "v"(from)); \
    result;                                                \
  })
#else
#define CONVERT(instruction, Result, from) __builtin_convertvector(from, Result)
#endif

// Each loads up to kLanes of the `count` values that remain, as float32, then zeros.
INLINE Floats widen(const float* from, int64_t count) {
  return load_part<Floats>(from, 4 * count);
}

INLINE Floats widen(const Bfloat16* from, int64_t count) {
  return (Floats)(CONVERT("vpmovzxwd", Bits, load_part<Halves>(from, 2 * count)) << 16);
}

INLINE Floats from_float16(Halves halves) {
#if defined(X86_INSTRUCTIONS) && defined(__F16C__)
  return CONVERT("vcvtph2ps", Floats, halves);
#elif !defined(LANES) && defined(__aarch64__)
  Floats wide;
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(halves));
  return wide;
#else
  // Subnormal values go through an integer, because XLA's threads read subnormals as zero.
  const Ints bits = __builtin_convertvector(halves, Ints), size = bits & 0x7fff;
  const Ints tiny = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Ints usual = (size << 13) + (112 << 23), special = usual + (112 << 23);
  return (Floats)((size < 0x400    ? tiny
                   : size < 0x7c00 ? usual
                                   : special) |
                  (Ints)((Bits)(bits ^ size) << 16));
#endif
}

INLINE Floats widen(const Float16* from, int64_t count) {
  return from_float16(load_part<Halves>(from, 2 * count));
}

// Loads up to kLanes of the `count` bytes that remain, each extended to 16 bits by its sign.
INLINE Halves signed_bytes(const void* from, int64_t count) {
#if defined(X86_INSTRUCTIONS)
  const LaneBytes bytes = load_part<LaneBytes>(from, count);
  Halves halves;
  asm("vpmovsxbw %1, %0" : "=v"(halves) : "vm"(bytes));
  return halves;
#else
  return __builtin_convertvector(load_part<LaneBytes>(from, count), Halves);
#endif
}

INLINE Floats widen(const uint8_t* from, int64_t count) {
  return __builtin_convertvector(CONVERT("vpmovzxwd", Ints, signed_bytes(from, count)) & 255,
                                 Floats);
}

// This type is the upper byte of a float16.
INLINE Floats widen(const Float8E5M2* from, int64_t count) {
  return from_float16(signed_bytes(from, count) << 8);
}

// The bits make a float16 that is 256 times too small. Only NaN's carry into the top exponent bit.
INLINE Floats widen(const Float8E4M3* from, int64_t count) {
  const Halves bits = signed_bytes(from, count) << 7 & 0xbf80;
  return from_float16(bits | (bits + 0x80 & 0x4000)) * 256.f;
}

// Loads up to 2 * kLanes of the `count` values that remain, as 16-bit integers, then zeros.
INLINE Shorts widen(const int8_t* from, int64_t count) {
  return CONVERT("vpmovsxbw", Shorts, load_part<Bytes>(from, count));
}

// Returns the entry of a table of kLanes that the lowest bits of each lane name.
INLINE Floats permuted(const float* table, Bits index) {
  Floats found;
#if defined(X86_INSTRUCTIONS)
  asm("vpermps %2, %1, %0" : "=v"(found) : "v"(index), "v"(load<Floats>(table)));
#else
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[index[lane] % kLanes];
#endif
  return found;
}

// The same for a table of 16.
template <int Size = 16> INLINE Floats look_up(const float* table, Bits index) {
  if constexpr (Size == kLanes) return permuted(table, index);
  else {
    const Ints upper = (Ints)(index << (32 - __builtin_ctz(Size))) < 0;
    return upper ? look_up<Size / 2>(table + Size / 2, index) : look_up<Size / 2>(table, index);
  }
}

// Returns the byte of a table that each index below 16 names. The table repeats every 16 bytes.
INLINE Octets look_up_bytes(Octets table, Octets index) {
  Octets found;
#if defined(X86_INSTRUCTIONS)
  asm("vpshufb %2, %1, %0" : "=v"(found) : "v"(table), "v"(index));
#elif !defined(LANES) && defined(__aarch64__)
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(found) : "w"(table), "w"(index));
#else
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = table[index[i]];
#endif
  return found;
}

// Rounds to the nearest bfloat16, with ties to even. It is the upper half of each lane.
INLINE Bits bfloat16_bits(Floats values) {
  const Bits bits = (Bits)values;
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000 + Bits{};
}

// Rounds to bfloat16, and makes a word of each value and its like in the other vector.
INLINE Floats to_bfloat_pair(Floats first, Floats second) {
  return (Floats)(bfloat16_bits(first) >> 16 | (bfloat16_bits(second) & 0xffff0000));
}

// Rounds `count` values to bfloat16, and pads them with zeros to a multiple of kLanes. `to` may be
// `x`.
INLINE void to_bfloat16(const float* x, int64_t count, void* to) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const Bits rounded = bfloat16_bits(widen(x + at, count - at)) >> 16;
    store(static_cast<Bfloat16*>(to) + at, __builtin_convertvector(rounded, Halves));
  }
}

// GCC leaves some sums unfused on x86, which would make a row's rounding depend on its tile.
INLINE Floats multiply_add(Floats sums, Floats a, Floats b) {
#if defined(X86_INSTRUCTIONS) && defined(__FMA__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return sums + a * b;
#endif
}

// Adds to each sum the products of the two 16-bit integers in that lane of a and of b.
INLINE Ints add_integer_pairs(Ints sums, Floats a, Floats b) {
#if defined(X86_INSTRUCTIONS) && defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(X86_INSTRUCTIONS)
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#else
  const Ints low_a = (Ints)((Bits)a << 16) >> 16, low_b = (Ints)((Bits)b << 16) >> 16;
  sums += low_a * low_b + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
  return sums;
}

// The same, from sums of zero.
INLINE Ints integer_pairs(Floats a, Floats b) {
#if defined(X86_INSTRUCTIONS)
  Ints products;
  asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
#else
  return add_integer_pairs(Ints{}, a, b);
#endif
}

#if defined(LANES) || defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasBfloatPairs = true;
#else
constexpr bool kHasBfloatPairs = false;
#endif

// Adds to each sum the products of the two bfloat16 values in that lane of a and of b.
INLINE Floats add_bfloat_pairs(Floats sums, Floats a, Floats b) {
#if !defined(LANES) && defined(__AVX512BF16__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif !defined(LANES) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
#else
  sums += (Floats)((Bits)a & 0xffff0000) * (Floats)((Bits)b & 0xffff0000);
  sums += (Floats)((Bits)a << 16) * (Floats)((Bits)b << 16);
#endif
  return sums;
}

// Tells the processor that this thread is waiting in a loop.
INLINE void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
