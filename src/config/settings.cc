#include "config/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"
#include "config/argparse.h"
#include "config/command_line.h"
#include "config/document.h"
#include "config/key_hints.h"

namespace shardfit::config {
namespace {

// A JSON object starts with a quoted key, where a YAML map in braces need not. A .json file may start with a comment.
bool is_json(std::string_view text, const Path& path) {
  text = trim(text);
  if (text.starts_with('{') && trim(text.substr(1)).starts_with('"')) return true;
  return lower(path.extension().string()) == ".json" && text.find_first_of("{[/") < text.find(':');
}

std::vector<Value> read_job_file(const Path& path, Problems& problems) {
  const std::string text = read_settings_text(path);
  const Source source{path.string()};
  Value root =
      is_json(text, path) ? parse_json_document(text, source, problems) : parse_yaml_document(text, source, problems);
  if (!root.is_map()) {
    throw UserError(fmt::format("{}: expected lines of `key: value`, but found {}. Check that this is the job file.",
                                source.name, root.shown()));
  }
  if (const Value* block = root.find("zero_optimization")) {
    throw UserError(
        fmt::format("{}: this is a DeepSpeed file, not a job. Give it as --deepspeed {}.", block->origin, source.name));
  }
  std::erase_if(root.items, [](const Value& item) { return item.is_comment(); });
  return std::move(root.items);
}

bool same_value(const Value& a, const Value& b) {
  if (a.number() && b.number()) return a.number() == b.number();
  if (a.flag() && b.flag()) return a.flag() == b.flag();
  return a.is_scalar() && b.is_scalar() && a.text == b.text;
}

bool is_unset(const Key& key, const Value& value) {
  if (key.type == Type::kProse) return value.kind == Value::Kind::kNull;
  return value.is_empty() || value.text == "None";  // As Python prints a missing value into a script.
}

bool is_off(const Key& key, const Value& value) {
  if (!key.fallback.empty()) return same_value(value, scalar("", "", std::string(key.fallback)));
  return value.flag() == false || value.number() == 0 || value.text == "none";
}

std::vector<std::string> items_of(const Key& key, const Value& value) {
  std::vector<std::string> items;
  const auto add = [&](const std::string& text) {
    if (key.type != Type::kWords) {
      for (std::string& part : split_list(text)) items.push_back(std::move(part));
    } else if (!text.empty()) {
      items.push_back(text);
    }
  };
  add(value.text);
  for (const Value& item : value.items) add(item.text);
  return items;
}

// As in ms-swift, a variable that is set already keeps its value. The launcher and the ranks read them.
void set_variables(const Value& variables, Problems& problems) {
  if (!variables.is_map() && !variables.is_empty()) {
    problems.expected(variables, "a map of environment variables");
    return;
  }
  for (const Value& variable : variables.items) {
    if (variable.kind == Value::Kind::kNull) continue;
    if (!variable.is_scalar() || setenv(variable.name.c_str(), variable.text.c_str(), /*replace=*/0) != 0) {
      problems.add(variable, "this cannot be an environment variable. Write `NAME: value`.");
    } else if (environment(variable.name.c_str()).value_or("") != variable.text) {
      problems.warn(variable, "this is not used, because the variable is set already, to another value.");
    }
  }
}

Path with_home(const std::string& written) {
  const std::optional<std::string> home = environment("HOME");
  return written.starts_with("~/") && home ? *home + written.substr(1) : written;
}

}  // namespace

std::string stated(const Value& value) {
  const char* preposition = value.origin == kCommandLine ? "on" : value.origin.starts_with("the ") ? "in" : "at";
  return fmt::format("{} is {} {} {}", value.name, printable(value.text), preposition, value.origin);
}

Settings::Settings(const std::vector<std::string>& arguments, const KeyTable& keys, Problems& problems)
    : keys_(keys), problems_(problems) {
  const CommandLine line = parse_command_line(spell_out(arguments, keys, problems), keys, problems);
  job_file_ = line.job_file;
  using Entry = std::pair<const Key*, Value>;
  std::vector<Entry> entries;
  const auto gather = [&](const std::vector<Value>& values, bool later_wins) {
    for (const Value& value : values) {
      const Key* key = keys.find(value.name);
      if (key == nullptr) {
        if (keys.is_swift && value.name == "ENV") {
          set_variables(value, problems);
        } else {
          unknown_.push_back(value);
        }
        continue;
      }
      const auto earlier = std::ranges::find(entries, key, &Entry::first);
      if (earlier == entries.end()) {
        entries.emplace_back(key, value);
      } else if (later_wins || is_unset(*key, earlier->second)) {
        earlier->second = value;
      } else if (!is_unset(*key, value) && !same_value(earlier->second, value)) {  // A saved job has both spellings.
        problems_.add(value, fmt::format("this key is already set at {}, as {}. Remove one of the two.",
                                         earlier->second.origin, earlier->second.name));
      }
    }
  };
  if (!job_file_.empty()) gather(read_job_file(add_file(job_file_), problems_), /*later_wins=*/false);
  gather(line.settings, /*later_wins=*/true);
  for (auto& [key, value] : entries) account_for(*key, std::move(value));
}

const Key& Settings::declared(std::string_view name) const {
  const Key* key = keys_.find(name);
  SHARDFIT_ASSERT(key != nullptr && key->role == Role::kHonoured);
  return *key;
}

void Settings::account_for(const Key& key, Value value) {
  if (is_unset(key, value)) return;
  // Only a flag's value is shown: others may be secrets.
  const std::string what = key.type == Type::kFlag ? value.text : "this";
  if (key.role != Role::kHonoured && !is_off(key, value)) ignored_[key.name] = value;
  if (!check(key, value)) {
    broken_.insert(key.name);
  } else if (key.role == Role::kHonoured) {
    values_[key.name] = std::move(value);
  } else if (key.role == Role::kNoEffect) {
    without_effect_.emplace_back(key.name);
  } else if (key.role == Role::kNotDone && !is_off(key, value)) {
    problems_.warn(value, fmt::format("{} is not acted on. {}", what, key.meaning));
  } else if (!is_off(key, value)) {
    problems_.add(value, fmt::format("{} is not supported yet. {}", what, key.meaning));
  }
}

bool Settings::check(const Key& key, Value& value) {
  const auto require = [&](bool holds, std::string_view what) {
    if (!holds) problems_.expected(value, what);
    return holds;
  };
  const bool is_list = !value.is_map() && std::ranges::all_of(value.items, &Value::is_scalar);
  switch (key.type) {
    case Type::kFlag:
      return require(value.flag().has_value(), "true or false");
    case Type::kNumber:
      return require(key.range.holds(value), key.range.described());
    case Type::kChoice:
      return check_choice(key, value);
    case Type::kText:
      return require(value.is_scalar() && value.text.find('\0') == std::string::npos, "a name or a path");
    case Type::kSecret:
      return require(value.is_scalar(), "a token");
    case Type::kProse:
      return require(value.is_scalar(), "text (put it in quotes)");
    case Type::kList:
      return require(is_list && !items_of(key, value).empty(), "names with commas between them");
    case Type::kWords:
      return require(is_list && !items_of(key, value).empty(), "one item, or a list of them");
    case Type::kSize:
    case Type::kSizes:
      return require(is_list, "a size such as 24GiB") && check_sizes(key, value);
    case Type::kAnything:
    case Type::kFlagOrWord:
      break;
  }
  return true;
}

bool Settings::check_choice(const Key& key, Value& value) {
  if (value.kind == Value::Kind::kList && value.items.size() == 1) {  // As ms-swift records its loss_type.
    value = scalar(value.name, value.origin, value.items.front().text);
  }
  // A YAML library reads a bare `no` as false, and writes it back so.
  const std::string word = value.flag() == false ? "no" : lower(trim(value.text));
  if (is_one_of(word, key.choices)) {
    value.text = word;
    return true;
  }
  if (key.unsupported_choices == "*" || is_one_of(word, key.unsupported_choices)) {
    problems_.add(value, fmt::format("{} is not supported yet. Use {}.", value.shown(), alternatives(key.choices)));
  } else {
    problems_.expected(value, alternatives(key.choices), did_you_mean(word, split_list(key.choices, ' ')));
  }
  return false;
}

bool Settings::check_sizes(const Key& key, const Value& value) {
  const auto is_size = [](const std::string& item) {
    constexpr int64_t kLeastBareCount = 4096;  // A bare "24" or "640" has lost its unit.
    return parse_bytes(item).value_or(Bytes{}).count >= (parse_integer(item) ? kLeastBareCount : 1);
  };
  const std::vector<std::string> items = items_of(key, value);
  const bool several = key.type == Type::kSizes;
  if (!items.empty() && (several || items.size() == 1) && std::ranges::all_of(items, is_size)) return true;
  problems_.expected(value, several ? "sizes with units, such as 24GiB or 15GiB,12GiB" : "a size such as 128GiB");
  return false;
}

const Value* Settings::given(std::string_view key) const {
  const auto found = values_.find(declared(key).name);
  return found == values_.end() ? nullptr : &found->second;
}

Value Settings::cite(std::string_view key) const {
  if (const Value* value = given(key)) return *value;
  const std::string job = job_file_.empty() ? std::string(kCommandLine) : job_file_.string();
  const auto derived = defaults_.find(key);
  return scalar(std::string(key), job,
                derived != defaults_.end() ? derived->second : std::string(declared(key).fallback));
}

std::string Settings::text(std::string_view key) const { return cite(key).text; }
bool Settings::flag(std::string_view key) const { return cite(key).flag() == true; }
double Settings::number(std::string_view key) const { return cite(key).number().value_or(0); }
std::vector<std::string> Settings::list(std::string_view key) const { return items_of(declared(key), cite(key)); }

Value Settings::map(std::string_view key, std::string_view expected) {
  Value value = cite(key);
  if (value.is_map() || value.is_empty()) return value;
  Value parsed;
  try {
    if (trim(value.text).starts_with('{')) {  // YAML, which also takes Python's quotes and bare keys.
      parsed = parse_yaml_document(value.text, {value.origin, /*has_lines=*/false}, problems_);
    } else if (value.text.ends_with(".json")) {
      const Path file = add_file(locate(value.text));
      parsed = parse_json_document(read_settings_text(file), {file.string()}, problems_);
    }
  } catch (const UserError& error) {
    if (value.text.ends_with(".json")) refuse(key, error.what());
  }
  if (!parsed.is_map()) {
    refuse(key, fmt::format("expected {}, but found {}.", expected, value.shown()));
    parsed.items.clear();
  }
  return {.kind = Value::Kind::kMap, .name = value.name, .origin = value.origin, .items = std::move(parsed.items)};
}

Path Settings::path(std::string_view key) const { return with_home(text(key)); }

Path Settings::locate(const std::string& written) const {
  Path here = with_home(written);
  std::error_code ignored;
  if (here.empty() || job_file_.empty() || std::filesystem::exists(here, ignored)) return here;
  Path beside = job_file_.parent_path() / here;
  return std::filesystem::exists(beside, ignored) ? beside : here;
}

void Settings::adopt(std::string_view key, const Value& literal) {
  const Key& declaration = declared(key);
  Value value = literal;
  const Value* earlier = given(key);
  if (!check(declaration, value)) {
    broken_.insert(declaration.name);
    values_.erase(declaration.name);
  } else if (earlier == nullptr) {
    if (!broken(key)) replace(key, std::move(value));
  } else if (!same_value(*earlier, value)) {
    problems_.add(value, fmt::format("this is {}, but {}. Make them agree, or write \"auto\" here.",
                                     printable(value.text), stated(*earlier)));
  }
}

void Settings::replace(std::string_view key, Value value) { values_[declared(key).name] = std::move(value); }

void Settings::refuse(std::string_view key, std::string_view message) {
  if (broken_.insert(declared(key).name).second) problems_.add(cite(key), message);
  values_.erase(key);
}

void Settings::require(std::string_view key, std::string_view remedy) {
  if (given(key) == nullptr) refuse(key, fmt::format("this key is missing. {}", remedy));
}

void Settings::set_aside(std::string_view keys) {
  for (const std::string& key : split_list(keys, ' ')) {
    if (values_.erase(declared(key).name) != 0) without_effect_.push_back(key);
  }
}

void Settings::refuse_ignored(std::string_view keys, std::string_view remedy) {
  for (const std::string& key : split_list(keys, ' ')) {
    if (const auto found = ignored_.find(key); found != ignored_.end()) {
      problems_.add(found->second, fmt::format("this is not supported yet. {}", remedy));
    }
  }
}

void Settings::warn_of_ignored(std::string_view key, std::string_view message) {
  if (const auto found = ignored_.find(key); found != ignored_.end()) problems_.warn(found->second, message);
}

void Settings::report_unknown_keys(bool allowed) {
  constexpr std::size_t kMaxWarnings = 50;
  for (std::size_t at = 0; at < unknown_.size(); ++at) {
    const Value& value = unknown_[at];
    if (!allowed) {
      problems_.add(value, "there is no such key." + hint_for_unknown(value.name, keys_));
    } else if (at < kMaxWarnings) {
      problems_.warn(value, "there is no such key, so it is ignored." + did_you_mean(value.name, keys_.names()));
    } else {
      without_effect_.push_back(printable(value.name));
    }
  }
}

void Settings::report_keys_without_effect() {
  if (without_effect_.empty()) return;
  problems_.notes.insert(problems_.notes.begin(), fmt::format("These keys have no effect: {}.", join(without_effect_)));
}

}  // namespace shardfit::config
