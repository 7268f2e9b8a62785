#include "rows/json_value.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/text_stream.h"

namespace shardfit {
namespace {

void write_python(const Json& value, std::optional<int> indent, int depth, std::string& out) {
  const auto new_line = [&](int level) {
    if (indent) out.append("\n").append(level * *indent, ' ');
  };
  if (value.is_binary()) {
    out.append(value.get_binary().begin(), value.get_binary().end());
  } else if (value.is_number_float()) {
    out += python_float(value.get<double>());
  } else if (!value.is_structured() || value.empty()) {
    out += value.dump();
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) out += indent ? "," : ", ";
      new_line(depth + 1);
      if (value.is_object()) out.append(Json(item.key()).dump()).append(": ");
      write_python(*item, indent, depth + 1, out);
    }
    new_line(depth);
    out += value.is_object() ? '}' : ']';
  }
}

// Appends the Python string that `text` starts with as a JSON one, and returns what follows it.
std::string_view respell_string(std::string_view text, std::string& out) {
  const char quote = text.front();
  out += '"';
  std::size_t at = 1;
  for (; at < text.size() && text[at] != quote; ++at) {
    if (text[at] != '\\' || at + 1 == text.size()) {
      out.append(text[at] == '"' ? "\\" : "") += text[at];
      continue;
    }
    const char kind = text[++at];
    const std::string_view digits = text.substr(at + 1, kind == 'x' ? 2 : kind == 'U' ? 8 : 0);
    std::uint32_t code = 0;
    if (kind == '\'') {
      out += kind;
    } else if (!digits.empty() && std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end() &&
               code <= 0x10FFFF) {
      code < 0x100 ? void(out += fmt::format("\\u{:04x}", code)) : append_utf8(code, out);
      at += digits.size();
    } else {
      out.append("\\") += kind;
    }
  }
  if (at < text.size()) out += '"';
  return text.substr(std::min(at + 1, text.size()));
}

std::string respell_as_json(std::string_view text) {
  using Spelling = std::pair<std::string_view, std::string_view>;
  constexpr std::array<Spelling, 9> kSpellings = {{{"True", "true"},
                                                   {"False", "false"},
                                                   {"None", "null"},
                                                   {"NaN", "null"},
                                                   {"nan", "null"},
                                                   {"Infinity", "null"},
                                                   {"-Infinity", "null"},
                                                   {"(", "["},
                                                   {")", "]"}}};
  std::string out;
  while (!text.empty()) {
    const auto word =
        std::ranges::find_if(kSpellings, [&](const Spelling& each) { return text.starts_with(each.first); });
    if (text.front() == '"' || text.front() == '\'') {
      text = respell_string(text, out);
    } else if (word != kSpellings.end()) {
      out += word->second;
      text.remove_prefix(word->first.size());
    } else {
      const bool last_comma = text.front() == ',' && trim(text.substr(1)).substr(0, 1).find_first_of("]})") == 0;
      if (!last_comma) out += text.front();
      text.remove_prefix(1);
    }
  }
  return out;
}

}  // namespace

Json parse_loose_json(std::string_view text) {
  try {
    return parse_data_json(text);
  } catch (const JsonFault& strict) {
    try {
      return parse_data_json(respell_as_json(trim(text)));
    } catch (const JsonFault&) {
      throw JsonFault(strict.what(), strict.offset);
    }
  }
}

Json parse_data_json(std::string_view text) { return parse_json_text(text, {.spellings = true}); }

std::string python_json(const Json& value, std::optional<int> indent) {
  std::string text;
  write_python(value, indent, 0, text);
  return text;
}

void forget_spellings(Json& value) {
  if (value.is_structured()) {
    for (Json& item : value) forget_spellings(item);
  } else if (value.is_binary() && python_json(value).find_first_of(".eE") != std::string::npos) {
    value = number_of(value).value_or(0);
  }
}

std::optional<double> number_of(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value.is_null() || value.is_structured()) return std::nullopt;
  const std::string text = lower(trim(value.is_string() ? value.get<std::string>() : python_json(value)));
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

Json without_nulls(const Json& value) {
  if (value.is_array()) {
    Json items = Json::array();
    for (const Json& item : value) items.push_back(without_nulls(item));
    return items;
  }
  if (!value.is_object()) return value;
  JsonMembers members;
  for (const auto& [key, item] : value.get_ref<const Json::object_t&>()) {
    if (!item.is_null()) members.emplace_back(key, without_nulls(item));
  }
  return object_of(std::move(members));
}

const Json& member(const Json& value, std::string_view name) {
  static const Json absent;
  const auto found = value.find(name);
  return found == value.end() ? absent : *found;
}

bool same_name(std::string_view written, std::string_view name) {
  const auto fold = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::equal(trim(written), name, {}, fold, fold);
}

bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

}  // namespace shardfit
