#include "config/problems.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/text.h"

namespace shardfit::config {
namespace {

constexpr std::size_t kMaxProblems = 50;

}  // namespace

void Problems::add(std::string message) {
  if (messages_.size() == kMaxProblems) {
    throw UserError(
        fmt::format("the job has more than {} problems. The first are:\n  {}", kMaxProblems, join(messages_, "\n  ")));
  }
  messages_.push_back(std::move(message));
}

void Problems::add(const Value& value, std::string_view message) {
  add(fmt::format("{}: {}: {}", value.origin, printable(value.name), message));
}

void Problems::warn(const Value& value, std::string_view message) {
  warnings.push_back(fmt::format("{}: {}: {}", value.origin, printable(value.name), message));
}

void Problems::expected(const Value& value, std::string_view what, std::string_view hint) {
  add(value, fmt::format("expected {}, but found {}.{}", what, value.shown(), hint));
}

void Problems::throw_if_any() const {
  if (messages_.empty()) return;
  if (messages_.size() == 1) throw UserError(messages_.front());
  throw UserError(fmt::format("the job has {} problems:\n  {}", messages_.size(), join(messages_, "\n  ")));
}

}  // namespace shardfit::config
