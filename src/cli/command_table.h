// Every command, declared once. Running, --help and completion all come from this table.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/arguments.h"
#include "config/keys.h"

namespace shardfit {

// An option that the command reads itself, as opposed to a key of its job.
struct Option {
  std::string_view name;
  std::string_view value;  // A placeholder, or choices with "|" between them. Empty for a flag.
  std::string_view meaning;
};

struct JobKeys {
  const config::KeyTable* table;
  std::string help;
};

struct Command {
  std::string_view name;
  std::function<int(Arguments)> run;
  std::string_view summary;
  std::string_view usage;  // With examples.
  std::vector<Option> options{};
  std::function<JobKeys(Arguments)> keys{};     // Given the words after the command's name.
  std::vector<std::string_view> first_words{};  // Offered after its name, in place of files.
};

const std::vector<Command>& commands();

const Command* find_command(std::string_view name);  // Null if there is none.

std::string overview();
std::string help(const Command& command, const Arguments& arguments);

}  // namespace shardfit
