#include "config/document.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"

namespace shardfit::config {
namespace {

constexpr Bytes kMaxFileSize = mib(1);
constexpr std::size_t kMaxDepth = 32;
constexpr std::size_t kMaxValues = 10'000;

void append_utf8(std::string& text, char32_t point) {
  const int tail = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  const char32_t lead = tail == 0 ? 0 : (0xFF80U >> tail) & 0xFFU;
  text += static_cast<char>(lead | point >> (6 * tail));
  for (int left = tail - 1; left >= 0; --left) text += static_cast<char>(0x80U | (point >> (6 * left) & 0x3FU));
}

// PowerShell's `>` writes such files. Without a byte-order mark, the first two letters are taken to be ASCII.
bool is_utf16(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return true;
  return bytes.size() >= 4 && (bytes[0] == 0) != (bytes[1] == 0) && (bytes[0] == 0) == (bytes[2] == 0) &&
         (bytes[1] == 0) == (bytes[3] == 0);
}

// A byte-order mark is kept.
std::string from_utf16(std::string_view bytes) {
  const std::size_t high = bytes[0] == '\xFF' || bytes[1] == 0 ? 1 : 0;
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + high]) << 8U | static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t point = unit(at);
    if (point >> 10U == 0x36 && at + 3 < bytes.size() && unit(at + 2) >> 10U == 0x37) {  // A surrogate pair.
      at += 2;
      point = 0x10000 + ((point & 0x3FFU) << 10U | (unit(at) & 0x3FFU));
    }
    append_utf8(text, point);
  }
  return text;
}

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
  std::string bytes = read_file(path, kMaxFileSize);
  if (is_utf16(bytes)) bytes = from_utf16(bytes);
  if (bytes.find('\0') != std::string::npos) {
    throw UserError(fmt::format("{}: this is not a text file. Check the path, or save it as UTF-8.", path.string()));
  }
  std::string text;
  for (std::size_t at = bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < bytes.size(); ++at) {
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
  const auto earlier = std::ranges::find(items, value.name, &Value::name);
  if (earlier == items.end()) {
    items.push_back(std::move(value));
  } else if (!value.name.starts_with('_')) {  // Files repeat "_comment".
    problems_.add(value, fmt::format("this key is already set at {}. Remove one of the two.", earlier->origin));
  }
}

}  // namespace shardfit::config
