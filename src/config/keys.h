// Every key of a job, declared once. Parsing, checking, --help and docs/settings.md all come from these tables.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/load.h"
#include "config/value.h"

namespace shardfit::config {

enum class Role {
  kHonoured,
  kNoEffect,
  kNotDone,     // Asks for something that leaves the weights as they are. A warning when switched on.
  kUnsupported  // Would change what is learned. An error when switched on.
};

enum class Type {
  kFlag,
  kNumber,
  kChoice,
  kText,        // A name or a path. Empty means the default.
  kProse,       // Kept exactly, also when empty.
  kList,        // A YAML list, or items with commas between them.
  kWords,       // A YAML list, or several words of a command line. A comma is part of its item.
  kSize,        // Of memory.
  kSizes,       // A list of those.
  kAnything,    // Checked by its reader, if it has one.
  kFlagOrWord,  // The same, but a flag may come without a value.
  kSecret,      // A token, or a flag for none. Never shown or saved.
};

struct Key {
  std::string_view name;
  Type type = Type::kAnything;
  std::string_view
      fallback{};  // The default, as a user would write it. A key that is not acted on is off at this value.
  std::string_view meaning{};  // For a key without effect the reason; for the other roles, what to do instead.
  Range range{};               // Of a number.
  std::string_view choices{};  // Space-separated.
  std::string_view unsupported_choices{};  // Real elsewhere; "*" for all others.
  Role role = Role::kHonoured;
  std::string_view other_names{};  // Older spellings, space-separated.

  Key formerly(std::string_view names) const;
  bool may_stand_alone() const { return type == Type::kFlag || type == Type::kFlagOrWord || type == Type::kSecret; }
};

Key flag_key(std::string_view name, std::string_view meaning, std::string_view fallback = "false");
Key text_key(std::string_view name, std::string_view fallback, std::string_view meaning);
Key number_key(std::string_view name, std::string_view fallback, Range range, std::string_view meaning);
Key choice_key(std::string_view name, std::string_view fallback, std::string_view meaning, std::string_view choices,
               std::string_view unsupported = "");

constexpr Range kStepsOrShare{.high = 1e12};
constexpr Range kLoraRank = whole_numbers(1, 65536);

struct Section {
  std::string_view title;
  std::vector<Key> keys;
};

// Keys that share one explanation. Names are space-separated; `name=value` gives the default.
struct KeyGroup {
  Role role;
  std::string_view explanation;
  std::string_view flags;  // Off by default, unless it says otherwise.
  std::string_view others{};

  std::vector<Key> keys() const;
};

// The keys of one command. All its text is static.
struct KeyTable {
  std::vector<Section> sections;              // The honoured keys.
  std::vector<KeyGroup> groups;               // All others.
  bool is_swift = false;                      // Any list may be several words, and a job file may have a map ENV.
  std::map<std::string_view, Key> by_name{};  // Under older spellings too.

  // Fills by_name from the sections and groups. A name must not occur twice.
  void index();
  // Takes `-` for `_`, and older spellings. Null if there is no such key.
  const Key* find(std::string_view name) const;
  bool honours(std::string_view name) const;
  // The honoured ones first.
  std::vector<std::string> names() const;
};

const KeyTable& keys_of(Dialect dialect);
const KeyTable& export_keys();

// The parts of those tables, not yet indexed.
KeyTable trainer_keys();  // What both dialects take from the Hugging Face Trainer, and shardfit's own.
KeyTable llamafactory_keys();
KeyTable swift_keys(bool pretraining);

// The key's meaning, with its choices and older spellings.
std::string full_meaning(const Key& key);

// The honoured keys, for --help.
std::string describe(const KeyTable& table);

}  // namespace shardfit::config
