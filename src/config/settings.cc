#include "config/settings.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "config/document.h"

namespace shardfit::config {
namespace {

const Key& declared(std::string_view name) {
  const Key* key = find_key(name);
  SHARDFIT_ASSERT(key != nullptr && key->role == Role::kHonoured);
  return *key;
}

std::vector<Value> read_job_file(const Path& path, Problems& problems) {
  const std::string text = read_settings_text(path);
  const Source source{path.string()};
  Value root = lower(path.extension().string()) == ".json" ? parse_json_document(text, source, problems)
                                                           : parse_yaml_document(text, source, problems);
  if (!root.is_map()) {
    throw UserError(fmt::format("{}: expected lines of `key: value`, but found {}. Check that this is the job file.",
                                source.name, root.shown()));
  }
  if (const Value* block = root.find("zero_optimization")) {
    throw UserError(
        fmt::format("{}: this is a DeepSpeed file, not a job. Give it as --deepspeed {}.", block->origin, source.name));
  }
  std::erase_if(root.items, [](const Value& item) { return item.name.starts_with("_comment"); });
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

std::vector<std::string> items_of(const Value& value) {
  std::vector<std::string> items = split_list(value.text);
  for (const Value& item : value.items) {
    for (std::string& part : split_list(item.text)) items.push_back(std::move(part));
  }
  return items;
}

}  // namespace

std::string stated(const Value& value) {
  return fmt::format("{} is {} {} {}", value.name, printable(value.text), value.origin == kCommandLine ? "on" : "at",
                     value.origin);
}

Settings::Settings(const CommandLine& line, Problems& problems) : problems_(problems), job_file_(line.job_file) {
  using Entry = std::pair<const Key*, Value>;
  std::vector<Entry> entries;
  const auto gather = [&](const std::vector<Value>& values, bool later_wins) {
    for (const Value& value : values) {
      const Key* key = known_key(value);
      if (key == nullptr) continue;
      const auto earlier = std::ranges::find(entries, key, &Entry::first);
      if (earlier == entries.end()) {
        entries.emplace_back(key, value);
      } else if (later_wins) {
        earlier->second = value;
      } else {
        problems_.add(value, fmt::format("this key is already set at {}, as {}. Remove one of the two.",
                                         earlier->second.origin, earlier->second.name));
      }
    }
  };
  if (!job_file_.empty()) gather(read_job_file(job_file_, problems_), /*later_wins=*/false);
  gather(line.settings, /*later_wins=*/true);
  for (auto& [key, value] : entries) account_for(*key, std::move(value));
}

const Key* Settings::known_key(const Value& value) {
  if (const Key* key = find_key(value.name)) return key;
  const std::string hint = did_you_mean(value.name, all_key_names());
  problems_.add(value, "there is no such key." + (hint.empty() ? " Remove it; --help lists the keys." : hint));
  return nullptr;
}

void Settings::account_for(const Key& key, Value value) {
  if (is_unset(key, value)) return;
  if (!check(key, value)) {
    broken_.insert(key.name);
  } else if (key.role == Role::kHonoured) {
    values_[key.name] = std::move(value);
  } else if (key.role == Role::kNoEffect) {
    without_effect_.emplace_back(key.name);
  } else if (!is_off(key, value)) {
    // Only a flag's value is shown: others may be secrets.
    const std::string what = key.type == Type::kFlag ? value.text : "this";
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
    case Type::kProse:
      return require(value.is_scalar(), "text (put it in quotes)");
    case Type::kList:
      return require(is_list && !items_of(value).empty(), "names with commas between them");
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
  const std::vector<std::string> items = items_of(value);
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
  return scalar(std::string(key), job, std::string(declared(key).fallback));
}

std::string Settings::text(std::string_view key) const { return cite(key).text; }
bool Settings::flag(std::string_view key) const { return cite(key).flag() == true; }
double Settings::number(std::string_view key) const { return cite(key).number().value_or(0); }
std::vector<std::string> Settings::list(std::string_view key) const { return items_of(cite(key)); }

Path Settings::path(std::string_view key) const {
  const std::string written = text(key);
  const std::optional<std::string> home = environment("HOME");
  return written.starts_with("~/") && home ? *home + written.substr(1) : written;
}

Path Settings::input_path(std::string_view key) const {
  Path here = path(key);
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

std::map<std::string, std::string> Settings::origins() const {
  std::map<std::string, std::string> result;
  for (const auto& [name, value] : values_) result.emplace(name, value.origin);
  return result;
}

}  // namespace shardfit::config
