// Compares the products with plain loops whenever the library is opened. They use every instruction
// that vectors.h names, so a compiler or a processor that gets one wrong is never trusted.
#pragma once

#include "matmul.h"

// The weights and the inputs are whole numbers from -2 to 2, so every sum is exact.
// `weight_of` and `input_of` hold those five in their stored forms.
template <class Math, class T, class Input>
static bool multiplies_right(const T (&weight_of)[5], const Input (&input_of)[5]) {
  constexpr int kHeight = kRows + 1, kInputs = 4 * kLanes + 2, kOutputs = kPanel + 3;
  const auto pick = [](int index) { return index * index / 7 % 5; };
  T weights[kOutputs * kInputs];
  alignas(float) Input x[kHeight * kInputs];
  float y[kHeight * kOutputs];
  for (int i = 0; i < kOutputs * kInputs; ++i) weights[i] = weight_of[pick(i)];
  for (int i = 0; i < kHeight * kInputs; ++i) x[i] = input_of[pick(i + 11)];
  bool right = true;
  for (int rows = 3; rows <= kHeight; rows += kHeight - 3) {
    const Product<T> p{reinterpret_cast<const float*>(x),
                       kInputs / Math::kPerWord,
                       weights,
                       y,
                       kOutputs,
                       rows,
                       kInputs,
                       kOutputs};
    multiply<Math>(p, 0, kOutputs, rows > 3);
    for (int at = 0; at < rows * kOutputs; ++at) {
      int sum = 0;
      for (int i = 0; i < kInputs; ++i)
        sum +=
            (pick(at / kOutputs * kInputs + i + 11) - 2) * (pick(at % kOutputs * kInputs + i) - 2);
      right &= y[at] == sum;
    }
  }
  return right;
}

// Checks the instructions that only the 4-bit and 8-bit codes need.
static bool decodes_right() {
  float table[16];
  uint8_t bytes[4 * kLanes], reversed[4 * kLanes];
  for (int i = 0; i < 16; ++i) table[i] = i * i;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = 240 + i % 16, reversed[i] = 15 - i % 16;
  const Floats found = look_up(table, (Bits)(5 * lane_numbers(kEachLane)));
  const Floats widened = widen(bytes, kLanes), twos = (Floats)(0x20002 + Bits{});
  const Octets picked = look_up_bytes(load<Octets>(bytes), load<Octets>(reversed));
  const Ints products = integer_pairs(twos, (Floats)(0x30000 + lane_numbers(kEachLane)));
  bool right = true;
  for (int i = 0; i < 4 * kLanes; ++i) right &= picked[i] == 255 - i % 16;
  for (int i = 0; i < kLanes; ++i)
    right &= found[i] == table[5 * i % 16] && widened[i] == 240 + i && products[i] == 6 + 2 * i;
  return right;
}

static bool self_check() {
  const float floats[] = {-2, -1, 0, 1, 2};
  const Bfloat16 bfloats[] = {{0xc000}, {0xbf80}, {0}, {0x3f80}, {0x4000}};
  const Float16 halves[] = {{0xc000}, {0xbc00}, {0}, {0x3c00}, {0x4000}};
  const int8_t bytes[] = {-2, -1, 0, 1, 2};
  const int16_t shorts[] = {-2, -1, 0, 1, 2};
  if constexpr (kHasBfloatPairs)
    if (!multiplies_right<BfloatMath>(bfloats, bfloats)) return false;
  return decodes_right() && multiplies_right<FloatMath>(floats, floats) &&
         multiplies_right<FloatMath>(bfloats, floats) &&
         multiplies_right<FloatMath>(halves, floats) &&
         multiplies_right<IntegerMath>(bytes, shorts);
}
