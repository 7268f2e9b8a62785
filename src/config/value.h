// A setting as the user wrote it, in YAML, in JSON or on the command line, with the place where it stands.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit::config {

constexpr std::string_view kCommandLine = "the command line";
constexpr std::string_view kEnvironment = "the environment";

// Scalars stay text until a key gives them a type, so `no` can be a strategy's name and `1e-4` a number.
struct Value {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string name{};    // The key; empty for an item of a list.
  std::string origin{};  // "job.yaml:7", or kCommandLine.
  std::string text{};
  std::vector<Value> items{};  // Of a list or a map, in the order written.

  bool is_scalar() const { return kind == Kind::kScalar; }
  bool is_map() const { return kind == Kind::kMap; }
  bool is_auto() const { return text == "auto"; }
  bool is_empty() const { return text.empty() && items.empty(); }  // null, "", [] or {}.
  bool is_comment() const { return name.starts_with('_') || name == "comment" || name == "comments"; }

  std::optional<double> number() const;  // Finite.
  std::optional<bool> flag() const;
  const Value* find(std::string_view key) const;  // In a map. A null entry counts as absent.
  std::string shown() const;                      // For a message.
};

Value scalar(std::string name, std::string_view origin, std::string text);

// A user's key, cut and escaped for a message.
std::string printable(std::string_view name);

// Whether `word` is one of the space-separated `words`.
bool is_one_of(std::string_view word, std::string_view words);

// "a b c" gives "a, b or c".
std::string alternatives(std::string_view words);

// The numbers that a setting takes. Both ends belong to it unless they are marked open.
struct Range {
  static constexpr double kNoLimit = std::numeric_limits<double>::infinity();

  double low = 0;
  double high = kNoLimit;
  bool whole = false;
  bool open_low = false;
  bool open_high = false;

  bool holds(const Value& value) const;
  std::string described() const;  // "a whole number from 1 to 1,024".
};

constexpr Range whole_numbers(double low, double high = 1e12) { return {.low = low, .high = high, .whole = true}; }
constexpr Range kNotNegative{};
constexpr Range kPositive{.open_low = true};
constexpr Range kShare{.high = 1};
constexpr Range kBelowOne{.high = 1, .open_high = true};

}  // namespace shardfit::config
