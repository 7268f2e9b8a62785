#include "config/command_line.h"

#include <fmt/core.h>

#include "base/text.h"
#include "config/keys.h"

namespace shardfit::config {
namespace {

bool has_job_extension(const std::string& word) {
  return is_one_of(lower(Path(word).extension().string()), ".yaml .yml .json");
}

// The name of a job file may hold a `=`, as in runs/lr=1e-4.yaml.
bool is_assignment(const std::string& word) {
  const std::size_t equals = word.find('=');
  if (equals == std::string::npos) return false;
  std::error_code ignored;
  return find_key(word.substr(0, equals)) != nullptr || !std::filesystem::is_regular_file(word, ignored);
}

Value setting(std::string name, std::string text) {
  if (text == "null") return {.name = std::move(name), .origin = std::string(kCommandLine)};
  return scalar(std::move(name), kCommandLine, std::move(text));
}

Value assignment(const std::string& word) {
  const std::size_t equals = word.find('=');
  return setting(word.substr(0, equals), word.substr(equals + 1));
}

// The flag that --no_NAME switches off, or null.
const Key* negated_flag(const std::string& name) {
  if (find_key(name) != nullptr || !(name.starts_with("no_") || name.starts_with("no-"))) return nullptr;
  const Key* key = find_key(name.substr(3));
  return key != nullptr && key->type == Type::kFlag ? key : nullptr;
}

// Reads `--name` and perhaps `next`, the word after it (null at the end). Returns whether it used that word.
bool read_option(const std::string& name, const std::string* next, CommandLine& line, Problems& problems) {
  if (const Key* negated = negated_flag(name)) {
    line.settings.push_back(setting(std::string(negated->name), "false"));
    return false;
  }
  const Key* key = find_key(name);
  const bool may_stand_alone = key == nullptr || key->type == Type::kFlag || key->type == Type::kFlagOrWord;
  bool has_value = next != nullptr && !next->starts_with("--");
  if (has_value && may_stand_alone) {
    const bool is_job_file = key != nullptr && has_job_extension(*next);
    has_value = next->find('=') == std::string::npos && !is_job_file;
  }
  if (has_value || may_stand_alone) {
    line.settings.push_back(setting(name, has_value ? *next : "true"));
  } else {
    problems.add(fmt::format("{}: --{} needs a value after it.", kCommandLine, name));
  }
  return has_value;
}

}  // namespace

CommandLine parse_command_line(const std::vector<std::string>& arguments, Problems& problems) {
  CommandLine line;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const std::string& word = arguments[at];
    const bool is_option = word.starts_with("--") && word.size() > 2;
    if (is_option && word.find('=') == std::string::npos) {
      const std::string* next = at + 1 < arguments.size() ? &arguments[at + 1] : nullptr;
      if (read_option(word.substr(2), next, line, problems)) ++at;
    } else if (is_option || is_assignment(word)) {
      line.settings.push_back(assignment(is_option ? word.substr(2) : word));
    } else if (line.job_file.empty() && !word.empty() && !word.starts_with('-') &&
               (at == 0 || has_job_extension(word))) {
      line.job_file = word;
    } else {
      problems.add(fmt::format(
          "{}: {} belongs to no key. Give one job file, then key=value or --key value; the items of a list have commas "
          "between them, and no spaces.",
          kCommandLine, in_quotes(word)));
    }
  }
  return line;
}

}  // namespace shardfit::config
