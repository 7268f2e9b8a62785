#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "base/error.h"
#include "base/events.h"
#include "base/log.h"
#include "base/redaction.h"
#include "base/text.h"
#include "cli/command_table.h"
#include "config/hub_access.h"
#include "run/inputs.h"

namespace shardfit {
namespace {

// Copies the words, and blots out the originals that hold a token: `ps` shows those to every user of the machine.
Arguments take_arguments(std::span<char*> words) {
  Arguments arguments(words.begin(), words.end());
  config::hide_secrets_in(join(arguments, " "));
  for (char* word : words) {
    if (redacted(word) != word) std::fill_n(word, std::strlen(word), '*');
  }
  return arguments;
}

// deepspeed and torch.distributed.launch put this before the command. The environment says the same.
void drop_local_rank(Arguments& arguments) {
  if (arguments.empty()) return;
  const std::string& first = arguments.front();
  if (first.starts_with("--local_rank=") || first.starts_with("--local-rank=")) arguments.erase(arguments.begin());
}

bool take_help(Arguments& arguments) {
  if (arguments.size() >= 2 && arguments[0] == "completion" && arguments[1] == "--words") return false;
  if (!arguments.empty() && arguments.front() == "help") arguments.front() = "--help";
  // Whatever follows the script is its own.
  if (arguments.size() > 2 && arguments[0] == "run" && arguments[1] != "--help" && arguments[1] != "-h") return false;
  return std::erase(arguments, "--help") + std::erase(arguments, "-h") > 0;
}

[[noreturn]] void refuse_command(const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : commands()) names.emplace_back(command.name);
  throw UserError(fmt::format("there is no command {}.{} The commands: {}.", in_quotes(name), did_you_mean(name, names),
                              join(names)));
}

int run(Arguments arguments) {
  drop_local_rank(arguments);
  const bool wants_help = take_help(arguments);
  if (arguments.empty()) {
    if (!wants_help) throw UserError("give a command.\n\n" + overview());
    print_result(overview());
    return kExitDone;
  }
  const std::string name = arguments.front();
  if (name == "--version" || name == "version") {
    print_result("shardfit " SHARDFIT_VERSION "\n");
    return kExitDone;
  }
  arguments.erase(arguments.begin());
  const Command* command = find_command(name);
  if (command == nullptr) refuse_command(name);
  if (!wants_help) return command->run(std::move(arguments));
  print_result(help(*command, arguments));
  return kExitDone;
}

}  // namespace
}  // namespace shardfit

int main(int argc, char** argv) {
  try {
    shardfit::end_with_listener();
    return shardfit::run(shardfit::take_arguments({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    shardfit::log_error(error.what());
    return shardfit::exit_status(error);
  }
}
