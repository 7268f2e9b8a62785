// Every key of a job, declared once. Parsing, checking, --help and docs/settings.md all come from these tables.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/value.h"

namespace shardfit::config {

enum class Role { kHonoured, kNoEffect, kUnsupported };

enum class Type {
  kFlag,
  kNumber,
  kChoice,
  kText,        // A name or a path. Empty means the default.
  kProse,       // Kept exactly, also when empty.
  kList,        // A YAML list, or items with commas between them.
  kSize,        // Of memory.
  kSizes,       // A list of those.
  kAnything,    // Checked by its reader, if it has one.
  kFlagOrWord,  // The same, but a flag may come without a value.
};

struct Key {
  std::string_view name;
  Type type = Type::kAnything;
  std::string_view fallback{};  // The default, as a user would write it. An unsupported key is off at this value.
  std::string_view meaning{};   // For a key without effect the reason, for an unsupported one what to do instead.
  Range range{};                // Of a number.
  std::string_view choices{};   // Space-separated.
  std::string_view unsupported_choices{};  // Real elsewhere; "*" for all others.
  Role role = Role::kHonoured;
};

struct Section {
  std::string_view title;
  std::vector<Key> keys;
};

// Keys that share one explanation. Names are space-separated; `name=value` gives the default.
struct KeyGroup {
  std::string_view explanation;
  std::string_view flags;  // Off by default, unless it says otherwise.
  std::string_view others{};
};

const std::vector<Section>& honoured_keys();
std::span<const KeyGroup> no_effect_keys();
std::span<const KeyGroup> unsupported_keys();

std::vector<Key> keys_of(const KeyGroup& group, Role role);

// Takes `-` for `_`, and older spellings. Null if there is no such key.
const Key* find_key(std::string_view name);

std::vector<std::string> all_key_names();

// The key's meaning, with its choices.
std::string full_meaning(const Key& key);

}  // namespace shardfit::config
