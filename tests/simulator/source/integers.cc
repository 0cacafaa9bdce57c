// Integer arithmetic, operations on bits, and moves between registers.
#include "statement.h"

namespace {

__int128 exact(Type type, u64 word) {
  return type.is_signed() ? __int128(i64(type.extend(word))) : __int128(type.extend(word));
}

u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

u64 pair(u64 low, u64 high) { return u32(low) | high << 32; }

// Picks a byte of two words, or that byte's sign in all eight bits.
u64 pick_byte(u64 bytes, u64 selector) {
  u64 byte = bytes >> 8 * (selector & 7) & 0xff;
  return selector & 8 ? -(byte >> 7) & 0xff : byte;
}

u64 permute(u64 bytes, u64 selectors) {
  return pick_byte(bytes, selectors) | pick_byte(bytes, selectors >> 4) << 8 |
         pick_byte(bytes, selectors >> 8) << 16 | pick_byte(bytes, selectors >> 12) << 24;
}

u64 reverse(u64 word, u32 bits) {
  u64 result = 0;
  for (u32 n = 0; n < bits; n++) result |= (word >> n & 1) << (bits - 1 - n);
  return result;
}

// Applies a truth table of three inputs to each bit.
u64 look_up(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
#pragma GCC unroll 8
  for (int n = 0; n < 8; n++)
    result |= -(table >> n & 1) & (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
  return result;
}

u64 insert_field(u64 field, u64 word, u8 start, u8 length, u32 bits) {
  if (start >= bits) return word;
  return (word & ~(low_bits(length) << start)) | (field & low_bits(length)) << start;
}

u64 extract_field(Type type, u64 word, u8 start, u8 length) {
  if (!length) return 0;
  Type field{type.kind, std::min<int>(length, 64)};
  return field.extend(exact(type, word) >> std::min<int>(start, 64));
}

Operation with_carry(const Statement& s) {
  Type type = s.types[0], plain{Kind::kUnsigned, type.bits};
  bool takes = s.name().back() == 'c', gives = s.has("cc"), high = s.has("hi");
  bool multiplies = s.is_any({"mad", "madc"}), subtracts = s.is_any({"sub", "subc"});
  return [=](Warp& warp, u32 lanes) {
    for (int lane : LanesIn{lanes}) {
      u64 a = warp.in(s[1])[lane], b = warp.in(s[2])[lane];
      u64 carry = takes && warp.carry >> lane & 1;
      if (multiplies) {
        a = (unsigned __int128)exact(type, a) * exact(type, b) >> (high ? type.bits : 0);
        b = warp.in(s[3])[lane];
      }
      __int128 x = plain.extend(a), y = plain.extend(b);
      __int128 sum = subtracts ? x - y - carry : x + y + carry;
      if (gives) warp.carry = (warp.carry & ~(1u << lane)) | u32(sum >> type.bits & 1) << lane;
      warp.out(s[0])[lane] = sum;
    }
    return true;
  };
}

// Works on two 16-bit integers in each word.
Operation packed(const Statement& s) {
  if (!s.is_any({"add", "min", "max"})) return {};
  auto half = [type = s.types[0], adds = s.is("add"), least = s.is("min")](u64 a, u64 b) -> u16 {
    if (adds) return a + b;
    return (type.rank(a) < type.rank(b)) == least ? a : b;
  };
  return LANEWISE(half(a, b) | u32(half(a >> 16, b >> 16)) << 16);
}

// A `mul` has no third source, so its c is zero.
Operation multiply(const Statement& s) {
  Type type = s.types[0];
  if (s.has("wide")) return LANEWISE(type.extend(a) * type.extend(b) + c);
  if (!s.has("hi")) return LANEWISE(a * b + c);
  if (type.bits < 64) return LANEWISE((type.extend(a) * type.extend(b) >> type.bits) + c);
  return LANEWISE(u64((unsigned __int128)exact(type, a) * exact(type, b) >> 64) + c);
}

Operation shift(const Statement& s) {
  Type type = s.types[0];
  u64 bits = type.bits;
  if (s.is("shf")) {
    auto by = [clamps = s.has("clamp")](u32 n) -> u64 {
      return clamps ? std::min(n, 32u) : n & 31;
    };
    return s.has("l") ? LANEWISE(pair(a, b) << by(c) >> 32) : LANEWISE(pair(a, b) >> by(c));
  }
  // The masks stand for conditions, which would keep the compiler from vectorising.
  if (s.is("shl")) return LANEWISE(a << (b & 63) & -u64((b & UINT32_MAX) < bits));
  if (type.is_signed()) return LANEWISE(i64(type.extend(a)) >> std::min<u64>(b & UINT32_MAX, 63));
  return LANEWISE(type.extend(a) >> (b & 63) & -u64((b & UINT32_MAX) < bits));
}

}  // namespace

Operation integer_arithmetic(const Statement& s) {
  Type type = s.types[0];
  u32 bits = type.bits;
  if (s.has("cc") || s.is_any({"addc", "subc", "madc"})) return with_carry(s);
  if (s.has("sat") || s.has("relu")) return {};
  if (type.count == 2) return packed(s);
  if (s.is_any({"mul", "mad"})) return multiply(s);
  if (s.is_any({"shl", "shr", "shf"})) return shift(s);
  if (s.is("add")) return LANEWISE(a + b);
  if (s.is("sub")) return LANEWISE(a - b);
  if (s.is("and")) return LANEWISE(a & b);
  if (s.is("or")) return LANEWISE(a | b);
  if (s.is("xor")) return LANEWISE(a ^ b);
  if (s.is("not")) return LANEWISE(~a);
  if (s.is("neg")) return LANEWISE(-a);
  if (s.is("abs")) return LANEWISE(i64(type.extend(a)) < 0 ? -a : a);
  if (s.is("div")) return LANEWISE(type.extend(b) ? u64(exact(type, a) / exact(type, b)) : ~0ull);
  if (s.is("rem")) return LANEWISE(type.extend(b) ? u64(exact(type, a) % exact(type, b)) : a);
  if (s.is("min")) return LANEWISE(type.rank(a) < type.rank(b) ? a : b);
  if (s.is("max")) return LANEWISE(type.rank(a) > type.rank(b) ? a : b);
  if (s.is("popc")) return LANEWISE(std::popcount(type.extend(a)));
  if (s.is("clz")) return LANEWISE(std::countl_zero(type.extend(a)) - (64 - bits));
  if (s.is("bfind") && !type.is_signed() && !s.has("shiftamt"))
    return LANEWISE(63 - std::countl_zero(type.extend(a)));
  if (s.is("prmt") && s.words.size() == 2) return LANEWISE(permute(pair(a, b), c));
  if (s.is("bfi")) return LANEWISE(insert_field(a, b, c, d, bits));
  if (s.is("bfe")) return LANEWISE(extract_field(type, a, b, c));
  if (s.is("brev")) return LANEWISE(reverse(a, bits));
  if (s.is("lop3")) return LANEWISE(look_up(a, b, c, d));
  return {};
}

// Besides copying or selecting, a move can pack several registers into one, or unpack one.
Operation move(const Statement& s) {
  if (s.is("selp")) return LANEWISE(c & 1 ? a : b);
  std::vector<int> to = s.operands[0].registers, from = s.operands[1].registers;
  u64 offset = s.operands[1].offset;
  if (to.size() == 1 && from.size() == 1) return LANEWISE(a + offset);
  if (s.types[0].bits > 64) return {};
  u32 bits = s.types[0].bits / std::max(to.size(), from.size());
  u64 kept = from.size() == 1 ? ~0ull : low_bits(bits);
  return [=](Warp& warp, u32 lanes) {
    Lanes whole, part;
    const u64* first = warp.in(from[0]);
    for (int lane = 0; lane < 32; lane++) whole[lane] = first[lane] & kept;
    for (size_t n = 1; n < from.size(); n++) {
      const u64* words = warp.in(from[n]);
      for (int lane = 0; lane < 32; lane++) whole[lane] |= (words[lane] & kept) << n * bits;
    }
    for (size_t n = 0; n < to.size(); n++) {
      for (int lane = 0; lane < 32; lane++) part[lane] = whole[lane] >> n * bits;
      warp.set(to[n], part.data(), lanes);
    }
    return true;
  };
}

Operation convert_address(const Statement& s) {
  u64 offset = s.operands[1].offset, space = u64(s.space()) << kSpaceShift;
  if (s.space() == Space::kGlobal) return LANEWISE(a + offset);
  return s.has("to") ? LANEWISE(u32(a)) : LANEWISE(u32(a + offset) | space);
}
