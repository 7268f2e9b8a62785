// Other programs as the ranks of a job: a user's script on this machine, or this program on others.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

using ProgramVariables = std::map<std::string, std::string>;

struct Program {
  std::string label;  // "rank 3", for messages.
  std::vector<std::string> words;
  ProgramVariables variables{};  // Beside those of this process.
  std::string input{};  // If not empty, its standard input, which then stays open for as long as this process lives.
};

// Runs all at once, and passes signals on. The first failure ends the others, is reported, and gives the status.
int run_programs(const std::vector<Program>& programs, std::chrono::seconds longest_suspension);

// In place of this process. Throws UserError.
[[noreturn]] void become(const Program& program);

// `program` on another machine, in the same working folder. It ends with the connection. Its words and variables go
// through standard input, where `ps` does not show them.
Program over_ssh(const Program& program, const std::string& host, const std::vector<std::string>& ssh_options);

// As one word for a POSIX shell.
std::string shell_word(std::string_view text);

}  // namespace shardfit
