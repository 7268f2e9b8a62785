#include "config/keys.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "config/preference_keys.h"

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

KeyTable indexed(KeyTable table) {
  table.index();
  return table;
}

}  // namespace

Key Key::formerly(std::string_view names) const {
  Key key = *this;
  key.other_names = names;
  return key;
}

Key flag_key(std::string_view name, std::string_view meaning, std::string_view fallback) {
  return {name, Type::kFlag, fallback, meaning};
}

Key text_key(std::string_view name, std::string_view fallback, std::string_view meaning) {
  return {name, Type::kText, fallback, meaning};
}

Key number_key(std::string_view name, std::string_view fallback, Range range, std::string_view meaning) {
  return {name, Type::kNumber, fallback, meaning, range};
}

Key choice_key(std::string_view name, std::string_view fallback, std::string_view meaning, std::string_view choices,
               std::string_view unsupported) {
  return {name, Type::kChoice, fallback, meaning, {}, choices, unsupported};
}

std::vector<Key> KeyGroup::keys() const {
  std::vector<Key> result;
  const auto add = [&](std::string_view entries, Type type, std::string_view fallback) {
    for (const std::string_view entry : words_of(entries)) {
      const std::size_t equals = entry.find('=');
      Key key{.name = entry.substr(0, equals), .type = type, .meaning = explanation, .role = role};
      key.fallback = equals == std::string_view::npos ? fallback : entry.substr(equals + 1);
      // A flag whose default is a word takes words too.
      if (type == Type::kFlag && !is_one_of(key.fallback, "true false")) key.type = Type::kFlagOrWord;
      result.push_back(key);
    }
  };
  add(flags, Type::kFlag, "false");
  add(others, Type::kAnything, "");
  return result;
}

void KeyTable::index() {
  const auto add = [this](std::string_view name, const Key& key) {
    const bool is_new = by_name.emplace(name, key).second;
    SHARDFIT_ASSERT(is_new);
  };
  for (const Section& section : sections) {
    for (const Key& key : section.keys) {
      add(key.name, key);
      for (const std::string_view name : words_of(key.other_names)) add(name, key);
    }
  }
  for (const KeyGroup& group : groups) {
    for (const Key& key : group.keys()) add(key.name, key);
  }
}

const Key* KeyTable::find(std::string_view name) const {
  std::string spelling(name);
  std::ranges::replace(spelling, '-', '_');
  const auto found = by_name.find(spelling);
  return found == by_name.end() ? nullptr : &by_name.at(found->second.name);
}

bool KeyTable::honours(std::string_view name) const {
  const Key* key = find(name);
  return key != nullptr && key->role == Role::kHonoured;
}

std::vector<std::string> KeyTable::names() const {
  std::vector<std::string> result;
  result.reserve(by_name.size());
  for (const auto& [name, key] : by_name) result.emplace_back(name);
  // Of two names that are equally close to a slip, the first is suggested.
  std::ranges::stable_partition(result,
                                [this](const std::string& name) { return find(name)->role == Role::kHonoured; });
  return result;
}

const KeyTable& keys_of(Dialect dialect) {
  static const KeyTable llamafactory = indexed(llamafactory_keys());
  static const KeyTable sft = indexed(swift_keys(/*pretraining=*/false));
  static const KeyTable pretraining = indexed(swift_keys(/*pretraining=*/true));
  static const KeyTable rlhf = indexed(with_rlhf_keys(swift_keys(/*pretraining=*/false)));
  if (dialect == Dialect::kSwiftRlhf) return rlhf;
  return dialect == Dialect::kLlamaFactory ? llamafactory : dialect == Dialect::kSwift ? sft : pretraining;
}

std::string full_meaning(const Key& key) {
  std::string text(key.meaning);
  if (key.type == Type::kChoice) text += fmt::format(": {}.", alternatives(key.choices));
  if (!key.other_names.empty()) text += fmt::format(" Also spelled {}.", alternatives(key.other_names));
  return text;
}

std::string describe(const KeyTable& table) {
  std::string text;
  for (const Section& section : table.sections) {
    text += fmt::format("{}:\n", section.title);
    for (const Key& key : section.keys) {
      const std::string fallback = key.fallback.empty() ? "" : fmt::format(" Default: {}.", key.fallback);
      text += wrapped(fmt::format("  {:<31}", key.name), full_meaning(key) + fallback);
    }
    text += '\n';
  }
  return text;
}

}  // namespace shardfit::config
