#include "config/document.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/text_decoder.h"

namespace shardfit::config {
namespace {

constexpr Bytes kMaxFileSize = mib(1);
constexpr std::size_t kMaxDepth = 32;
constexpr std::size_t kMaxValues = 10'000;

// Whether every lead byte has its continuation bytes, which text in a legacy code page lacks.
bool looks_like_utf8(std::string_view text) {
  int awaited = 0;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if ((byte >> 6U == 2) != (awaited > 0) || byte > 0xF4) return false;
    awaited = awaited > 0 ? awaited - 1 : byte >= 0xF0 ? 3 : byte >= 0xE0 ? 2 : byte >= 0xC0 ? 1 : 0;
  }
  return awaited == 0;
}

}  // namespace

std::string Source::origin(std::size_t line) const { return has_lines ? fmt::format("{}:{}", name, line) : name; }

std::string read_text_file(const Path& path) {
  const std::string bytes = read_decoded(path, kMaxFileSize);
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    if (bytes.compare(at, 2, "\r\n") != 0) text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  return text;
}

std::string read_settings_text(const Path& path) {
  std::string text = read_text_file(path);
  if (text.starts_with("```")) {
    throw UserError(fmt::format("{}:1: the text is inside a Markdown fence. Remove the ``` lines.", path.string()));
  }
  return text;
}

void TreeBuilder::add(Value value, std::size_t line) {
  value.origin = source_.origin(line);
  if (!looks_like_utf8(value.text)) {
    throw UserError(fmt::format("{}: this text is not UTF-8. Save the file as UTF-8.", value.origin));
  }
  count(value, line, open_.size());
  attach(std::move(value));
}

void TreeBuilder::open(Value::Kind kind, std::size_t line) {
  Value value{.kind = kind, .origin = source_.origin(line)};
  count(value, line, open_.size());
  open_.push_back({.value = std::move(value)});
}

void TreeBuilder::close() {
  Value value = std::move(open_.back().value);
  open_.pop_back();
  attach(std::move(value));
}

// Counts what a YAML alias expands to as well, so a small file cannot become a huge tree.
void TreeBuilder::count(const Value& value, std::size_t line, std::size_t depth) {
  text_bytes_ += value.name.size() + value.text.size();
  if (depth > kMaxDepth || ++values_ > kMaxValues || text_bytes_ > static_cast<std::size_t>(kMaxFileSize.count * 4)) {
    throw UserError(fmt::format(
        "{}: this is too large for a file of settings, which has at most {} keys and values, nested {} deep. Check "
        "that this is the right file.",
        source_.origin(line), kMaxValues, kMaxDepth));
  }
  for (const Value& item : value.items) count(item, line, depth + 1);
}

void TreeBuilder::attach(Value value) {
  if (open_.empty()) {
    root_ = std::move(value);
    return;
  }
  Container& parent = open_.back();
  std::vector<Value>& items = parent.value.items;
  if (!parent.value.is_map()) {
    items.push_back(std::move(value));
    return;
  }
  parent.has_key = !parent.has_key;
  if (parent.has_key) {
    if (!value.is_scalar()) {
      throw UserError(
          fmt::format("{}: expected a key, but found {}. Write `key: value`.", value.origin, value.shown()));
    }
    parent.key = std::move(value);
    return;
  }
  value.name = parent.key.text;
  value.origin = parent.key.origin;
  const auto [place, is_new] = parent.places.emplace(value.name, items.size());
  if (is_new) {
    items.push_back(std::move(value));
  } else if (!value.is_comment()) {
    const std::string& earlier = items[place->second].origin;
    problems_.add(value, fmt::format("this key is already set at {}. Remove one of the two.", earlier));
  }
}

}  // namespace shardfit::config
