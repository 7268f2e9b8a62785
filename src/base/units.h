// Sizes in bytes, and integer rounding.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardfit {

using std::int32_t;
using std::int64_t;

struct Bytes {
  int64_t count = 0;

  constexpr Bytes& operator+=(Bytes other) { return *this = *this + other; }
  constexpr Bytes& operator-=(Bytes other) { return *this = *this - other; }
  friend constexpr Bytes operator+(Bytes a, Bytes b) { return {a.count + b.count}; }
  friend constexpr Bytes operator-(Bytes a, Bytes b) { return {a.count - b.count}; }
  friend constexpr Bytes operator*(Bytes a, int64_t times) { return {a.count * times}; }
  friend constexpr Bytes operator/(Bytes a, int64_t parts) { return {a.count / parts}; }
  friend constexpr auto operator<=>(Bytes, Bytes) = default;
};

constexpr Bytes mib(int64_t n) { return {n << 20}; }
constexpr Bytes gib(int64_t n) { return {n << 30}; }

// Reads "24GiB", "1.5 GB", "512MiB" or a bare count of bytes, in any case. GB is 10^9; GiB and G are 2^30.
// Empty for anything else, a negative size included, and from 2^60 bytes on.
std::optional<Bytes> parse_bytes(std::string_view text);

// "1.50 GiB", "12.0 MiB", "512 B".
std::string format_bytes(Bytes size);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t round_down(int64_t a, int64_t multiple) { return a / multiple * multiple; }

}  // namespace shardfit
