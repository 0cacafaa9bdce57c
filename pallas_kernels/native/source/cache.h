// The paged KV cache, and the write into it.
//
// It is [pages, 2, kv_heads, page_size, head_dim], flat after its first axis, with keys before
// values. The array holds the floats' bits as integers. With latent attention, a value is the start
// of its key, so the second axis has only the keys.
#pragma once

#include "threads.h"

// Returns the size of an element of a matrix of unsigned integers, or zero for any other array.
static int64_t unsigned_bytes(const Array& array) {
  if (array.is(U8, kAny, kAny)) return 1;
  if (array.is(U16, kAny, kAny)) return 2;
  return array.is(U32, kAny, kAny) ? 4 : 0;
}

struct Cache {
  char* data;
  int64_t pages, heads, page_size, dim, value_bytes;
  int64_t planes, value_dim;  // A page holds keys and values, or only keys. The size of a value.

  // Returns whether the array can be a cache of such heads. Without latents, `latent_dim` is zero.
  bool read(const Array& array, int64_t kv_heads, int64_t head_dim, int64_t latent_dim) {
    if (!kv_heads || latent_dim < 0 || latent_dim >= head_dim) return false;
    if (!(value_bytes = unsigned_bytes(array))) return false;
    data = array.as<char>(), pages = array.dims[0], heads = kv_heads, dim = head_dim;
    planes = latent_dim ? 1 : 2, value_dim = latent_dim ? latent_dim : dim;
    page_size = array.dims[1] / (planes * heads * dim);
    return page_size && array.dims[1] == planes * heads * page_size * dim;
  }

  char* key(int64_t page, int64_t head, int64_t offset) const {
    return data + ((planes * page * heads + head) * page_size + offset) * dim * value_bytes;
  }

  // This is in numbers, not bytes.
  int64_t key_to_value() const { return (planes - 1) * heads * page_size * dim; }
};

// Zero times a value that is not finite would reach the tokens before it, whose pages other
// requests may share. As NaN in the key, it reaches exactly the tokens that attend to it.
template <class Word>
static void write_head(const Cache& cache, const Word* k, const Word* v, char* to, Word exponent) {
  typedef Word Words __attribute__((vector_size(sizeof(Floats))));
  Word *key = reinterpret_cast<Word*>(to), *value = key + cache.key_to_value();
  for (int64_t i = 0; i < cache.dim; i += sizeof(Words) / sizeof(Word)) {
    const int64_t bytes = (cache.dim - i) * sizeof(Word);
    const Words its_key = load_part<Words>(k + i, bytes),
                its_value = load_part<Words>(v + i, bytes);
    const Words faults =
        (Words)(((its_key & exponent) == exponent) | ((its_value & exponent) == exponent));
    store_part(key + i, bytes, its_key | faults);  // All ones are a NaN.
    store_part(value + i, bytes, its_value & ~faults);
  }
}

// Takes the cache, k and v [tokens, kv_heads, head_dim] and slots [tokens], and updates the cache
// in place. Tokens with a negative slot are dropped. A 16-bit cache takes float32 as bfloat16.
// An 8-bit cache takes bytes that are ready to be stored, and a cache of latents takes such keys.
static Error write_cache(const Call& call) {
  REQUIRE(call.has(4, 1));
  const Array &k = call.input(1), &v = call.input(2), &slots = call.input(3);
  REQUIRE(k.is(F32, kAny, kAny, kAny) || k.is(BF16, kAny, kAny, kAny) ||
          k.is(F16, kAny, kAny, kAny) || k.is(U8, kAny, kAny, kAny));
  REQUIRE(v.is(k.dtype, k.dims[0], k.dims[1], k.dims[2]) && slots.is(S32, k.dims[0]));
  Cache cache;
  REQUIRE(call.output(0).data == call.input(0).data &&
          cache.read(call.output(0), k.dims[1], k.dims[2], call.attribute("latent_dim")));
  REQUIRE(k.dtype == F32 ? cache.value_bytes > 1 : cache.value_bytes == (k.dtype == U8 ? 1 : 2));
  const bool rounds = k.dtype == F32 && cache.value_bytes == 2;
  REQUIRE(!rounds || cache.planes == 2);
  int64_t tokens = k.dims[0];
  while (tokens && slots.as<int32_t>()[tokens - 1] < 0) --tokens;
  const int64_t work = 16 * tokens * cache.heads * cache.dim;
  return parallel_for(call, tokens, work, [&](int64_t from, int64_t to) -> Error {
    const int64_t padded = round_up(cache.dim, kLanes);
    auto* rounded = reinterpret_cast<uint16_t*>(thread_scratch.floats(padded));
    if (!rounded) return kOutOfMemory;
    for (int64_t token = from; token < to; ++token) {
      const int64_t slot = slots.as<int32_t>()[token];
      REQUIRE(slot < cache.pages * cache.page_size);
      for (int64_t head = 0; slot >= 0 && head < cache.heads; ++head) {
        const int64_t at = (token * cache.heads + head) * cache.dim;
        char* key = cache.key(slot / cache.page_size, head, slot % cache.page_size);
        if (cache.planes == 1) {
          memcpy(key, k.as<char>() + at * cache.value_bytes, cache.dim * cache.value_bytes);
        } else if (rounds) {
          to_bfloat16(k.as<float>() + at, cache.dim, rounded);
          to_bfloat16(v.as<float>() + at, cache.dim, rounded + padded);
          write_head<uint16_t>(cache, rounded, rounded + padded, key, 0x7f80);
        } else if (k.dtype == F32) {
          write_head(cache, k.as<uint32_t>() + at, v.as<uint32_t>() + at, key, 0x7f800000u);
        } else if (k.dtype == U8) {
          memcpy(key, k.as<char>() + at, cache.dim);
          memcpy(key + cache.key_to_value(), v.as<char>() + at, cache.dim);
        } else {
          const uint16_t exponent = k.dtype == BF16 ? 0x7f80 : 0x7c00;
          write_head(cache, k.as<uint16_t>() + at, v.as<uint16_t>() + at, key, exponent);
        }
      }
    }
    return nullptr;
  });
}
