#include "config/keys.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "config/load.h"

namespace shardfit::config {
namespace {

// The views point into `text`.
std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!(text = trim(text)).empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(words.back().size());
  }
  return words;
}

const std::map<std::string_view, Key>& keys_by_name() {
  static const auto table = [] {
    std::map<std::string_view, Key> keys;
    const auto add = [&keys](const std::vector<Key>& more) {
      for (const Key& key : more) {
        const bool is_new = keys.emplace(key.name, key).second;
        SHARDFIT_ASSERT(is_new);
      }
    };
    for (const Section& section : honoured_keys()) add(section.keys);
    for (const KeyGroup& group : no_effect_keys()) add(keys_of(group, Role::kNoEffect));
    for (const KeyGroup& group : unsupported_keys()) add(keys_of(group, Role::kUnsupported));
    return keys;
  }();
  return table;
}

// Appends `text` to `line`, continuing on new lines that are indented as far as `line` is long.
std::string wrapped(std::string line, std::string_view text) {
  constexpr std::size_t kWidth = 100;
  const std::size_t indent = line.size();
  std::string result;
  for (const std::string_view word : words_of(text)) {
    if (line.size() > indent && line.size() + 1 + word.size() > kWidth) {
      result += line + '\n';
      line.assign(indent, ' ');
    }
    line += ' ';
    line += word;
  }
  return result + line + '\n';
}

}  // namespace

std::vector<Key> keys_of(const KeyGroup& group, Role role) {
  std::vector<Key> keys;
  const auto add = [&](std::string_view entries, Type type, std::string_view fallback) {
    for (const std::string_view entry : words_of(entries)) {
      const std::size_t equals = entry.find('=');
      Key key{.name = entry.substr(0, equals), .type = type, .meaning = group.explanation, .role = role};
      key.fallback = equals == std::string_view::npos ? fallback : entry.substr(equals + 1);
      // A flag whose default is a word takes words too.
      if (type == Type::kFlag && !is_one_of(key.fallback, "true false")) key.type = Type::kFlagOrWord;
      keys.push_back(key);
    }
  };
  add(group.flags, Type::kFlag, "false");
  add(group.others, Type::kAnything, "");
  return keys;
}

const Key* find_key(std::string_view name) {
  std::string spelling(name);
  std::ranges::replace(spelling, '-', '_');
  if (spelling == "evaluation_strategy") spelling = "eval_strategy";
  const auto found = keys_by_name().find(spelling);
  return found == keys_by_name().end() ? nullptr : &found->second;
}

std::vector<std::string> all_key_names() {
  std::vector<std::string> names;
  for (const auto& [name, key] : keys_by_name()) names.emplace_back(name);
  // Of two names that are equally close to a slip, the first is suggested.
  std::ranges::stable_partition(names, [](const std::string& name) { return find_key(name)->role == Role::kHonoured; });
  return names;
}

std::string full_meaning(const Key& key) {
  if (key.type != Type::kChoice) return std::string(key.meaning);
  return fmt::format("{}: {}.", key.meaning, alternatives(key.choices));
}

}  // namespace shardfit::config

namespace shardfit {

std::string describe_keys() {
  std::string text;
  for (const config::Section& section : config::honoured_keys()) {
    text += fmt::format("{}:\n", section.title);
    for (const config::Key& key : section.keys) {
      const std::string fallback = key.fallback.empty() ? "" : fmt::format(" Default: {}.", key.fallback);
      text += config::wrapped(fmt::format("  {:<31}", key.name), config::full_meaning(key) + fallback);
    }
    text += '\n';
  }
  return text +
         "Write a key in the job file, as key=value or as --key value; - may stand for _. Other keys of\n"
         "LLaMA-Factory are reported as having no effect, or refused when they are switched on.\n";
}

}  // namespace shardfit
