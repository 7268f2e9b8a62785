// `completion`: the shells' scripts, and the answers that they ask the program for.
#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "cli/command_table.h"
#include "cli/commands.h"
#include "run/inputs.h"

namespace shardfit {
namespace {

// Each script runs `shardfit completion --words WORD... UNFINISHED`, which prints a line for each candidate: the whole
// word, a tab and a description. Where there is none, the shell offers files.

// Bash takes "=" for the end of a word, so the line is split afresh, and only the part after "=" is replaced.
constexpr std::string_view kBash = R"script(_shardfit() {
  local line=${COMP_LINE:0:COMP_POINT} words word
  read -ra words <<<"$line"
  [[ $line != *[[:space:]] ]] || words+=("")
  COMPREPLY=()
  while IFS=$'\t' read -r word _; do
    COMPREPLY+=("${word#*=}")
  done < <("${1/#\~/$HOME}" completion --words "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _shardfit shardfit
)script";

constexpr std::string_view kZsh = R"script(#compdef shardfit
_shardfit() {
  local -a found
  found=(${(f)"$(${~words[1]} completion --words "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
  if (( $#found )); then
    found=("${(@)found/$'\t'/:}")
    _describe shardfit found
  else
    compset -P '*='
    _files
  fi
}
if [[ $funcstack[1] == _shardfit ]]; then _shardfit "$@"; else compdef _shardfit shardfit; fi
)script";

constexpr std::string_view kFish = R"script(function __shardfit_complete
    set -l words (commandline -opc)
    set -l unfinished (commandline -ct)
    set -l program $words[1]
    set -e words[1]
    set -g __shardfit_found ($program completion --words $words "$unfinished" 2>/dev/null)
    set -q __shardfit_found[1]
end
complete -c shardfit -n __shardfit_complete -f -a '$__shardfit_found'
)script";

struct Candidate {
  std::string word;
  std::string_view description{};
};
using Candidates = std::vector<Candidate>;

Candidates names_of(const Command& command, const Arguments& earlier) {
  Candidates names = {{"--help", "Say how the command is used."}};
  for (const Option& option : command.options) names.push_back({fmt::format("--{}", option.name), option.meaning});
  if (!command.keys) return names;
  const JobKeys keys = command.keys(earlier);
  for (const config::Section& section : keys.table->sections) {
    for (const config::Key& key : section.keys) names.push_back({fmt::format("--{}", key.name), key.meaning});
  }
  return names;
}

// `name` may have its dashes in front. A flag's value is offered only after "=", since a flag may stand alone.
std::vector<std::string> values_of(const Command& command, const Arguments& earlier, std::string_view name,
                                   bool after_equals) {
  if (name.starts_with("--")) name.remove_prefix(2);
  for (const Option& option : command.options) {
    if (option.name == name && option.value.find('|') != std::string_view::npos) return split_list(option.value, '|');
  }
  const config::Key* key = command.keys ? command.keys(earlier).table->find(name) : nullptr;
  if (key == nullptr) return {};
  return split_list(key->type == config::Type::kFlag && after_equals ? "true false" : key->choices, ' ');
}

// `earlier` are the words between the command's name and `unfinished`.
Candidates candidates_for(const Command& command, const Arguments& earlier, const std::string& unfinished) {
  Candidates found;
  if (const std::size_t equals = unfinished.find('='); equals != std::string::npos) {
    for (const std::string& value : values_of(command, earlier, unfinished.substr(0, equals), true)) {
      found.push_back({unfinished.substr(0, equals + 1) + value});
    }
  } else if (unfinished.starts_with('-')) {
    found = names_of(command, earlier);
  } else if (!earlier.empty() && earlier.back().starts_with("--")) {
    for (std::string& value : values_of(command, earlier, earlier.back(), false)) found.push_back({std::move(value)});
  } else if (earlier.empty()) {
    for (const std::string_view word : command.first_words) found.push_back({std::string(word)});
  }
  return found;
}

std::string complete(Arguments words) {
  const std::string unfinished = words.empty() ? "" : words.back();
  Candidates found;
  if (words.size() > 1) {
    const Command* command = find_command(words.front());
    if (command != nullptr) found = candidates_for(*command, {words.begin() + 1, words.end() - 1}, unfinished);
  } else if (unfinished.starts_with('-')) {
    found = {{"--help", "List the commands"}, {"--version", "Print the version"}};
  } else {
    for (const Command& command : commands()) found.push_back({std::string(command.name), command.summary});
  }
  std::string lines;
  for (const auto& [word, description] : found) {
    if (word.starts_with(unfinished))
      lines += fmt::format("{}\t{}\n", word, description.substr(0, description.find(". ")));
  }
  return lines;
}

}  // namespace

int completion_command(const Arguments& arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "--words") {
    print_result(complete({arguments.begin() + 1, arguments.end()}));
  } else if (arguments.size() == 1 && (first == "bash" || first == "zsh" || first == "fish")) {
    print_result(first == "bash" ? kBash : first == "zsh" ? kZsh : kFish);
  } else {
    throw UserError("completion takes one shell: bash, zsh or fish. Run `shardfit completion --help`.");
  }
  return kExitDone;
}

}  // namespace shardfit
