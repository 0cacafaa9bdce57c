// What every file of the simulator uses: integer names, faults and settings.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// Stops the card's current work with a message in the format of printf. It throws a
// std::runtime_error, which `attempt` in driver.h reports.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// Returns the number in an environment variable.
long setting(const char* name, long otherwise = 0);
