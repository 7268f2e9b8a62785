#include "base/units.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <map>

#include "base/text.h"

namespace shardfit {

std::optional<Bytes> parse_bytes(std::string_view text) {
  static const std::map<std::string, double> units = {
      {"", 1},         {"b", 1},        {"kb", 1e3},     {"mb", 1e6},   {"gb", 1e9},   {"tb", 1e12},  {"kib", 0x1p10},
      {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}, {"k", 0x1p10}, {"m", 0x1p20}, {"g", 0x1p30}, {"t", 0x1p40}};
  text = trim(text);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  const auto unit = units.find(lower(trim(text.substr(rest - text.data()))));
  if (unit == units.end()) return std::nullopt;
  const double bytes = number * unit->second;
  if (!(bytes >= 0 && bytes < 0x1p60)) return std::nullopt;
  return Bytes{std::llround(bytes)};
}

std::string format_bytes(Bytes size) {
  const auto count = static_cast<double>(size.count);
  const double magnitude = std::abs(count);
  if (magnitude >= 0x1p40) return fmt::format("{:.2f} TiB", count / 0x1p40);
  if (magnitude >= 0x1p30) return fmt::format("{:.2f} GiB", count / 0x1p30);
  if (magnitude >= 0x1p20) return fmt::format("{:.1f} MiB", count / 0x1p20);
  if (magnitude >= 0x1p10) return fmt::format("{:.1f} KiB", count / 0x1p10);
  return fmt::format("{} B", size.count);
}

}  // namespace shardfit
