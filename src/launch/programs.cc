#include "launch/programs.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "launch/children.h"

namespace shardfit {
namespace {

// A pipe that holds `text`: the end to read from, and the other.
std::array<File, 2> filled_pipe(const std::string& text) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw RunError("cannot make a pipe: " + system_error_text());
  std::array<File, 2> pipe{File(ends[0], "a pipe"), File(ends[1], "a pipe")};
  if (fcntl(ends[1], F_SETPIPE_SZ, static_cast<int>(text.size())) < 0 ||
      write(ends[1], text.data(), text.size()) != std::ssize(text)) {
    throw RunError("cannot pass the command on: " + system_error_text());
  }
  return pipe;
}

[[noreturn]] void become_child(const Program& program, pid_t launcher, int input) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kExitFailed);
  if (input >= 0) dup2(input, STDIN_FILENO);
  try {
    become(program);
  } catch (const UserError& error) {
    log_error(error.what());
    _exit(kExitBadInput);
  }
}

// One that was killed says nothing, but is the cause of what the others say.
int report_ending(const std::vector<Children::Ending>& endings, const std::vector<Program>& programs) {
  const auto killed = std::ranges::find_if(endings, [](Children::Ending ending) { return WIFSIGNALED(ending.status); });
  const auto [index, status] = killed != endings.end() ? *killed : endings.front();
  const std::string& label = programs[index].label;
  if (WIFEXITED(status)) {
    log_error(fmt::format("{} ended with status {}.", label, WEXITSTATUS(status)));
    return WEXITSTATUS(status);
  }
  if (WIFSTOPPED(status)) {
    log_error(label + " has been suspended for too long. --silence-timeout sets how long that may last.");
  } else {
    const int signal = WTERMSIG(status);
    log_error(fmt::format(
        "{} was ended by signal {} ({}).{}", label, signal, strsignal(signal),
        signal == SIGKILL ? " If the system ran out of memory, give a lower --device-memory or --host-memory." : ""));
  }
  return kExitFailed;
}

}  // namespace

void become(const Program& program) {
  for (const auto& [name, value] : program.variables) setenv(name.c_str(), value.c_str(), /*replace=*/1);
  std::vector<char*> words;
  words.reserve(program.words.size() + 1);
  for (const std::string& word : program.words) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words.front(), words.data());
  throw UserError(fmt::format("cannot run {}: {}.", in_quotes(program.words.front(), 400), system_error_text()));
}

int run_programs(const std::vector<Program>& programs, std::chrono::seconds longest_suspension) {
  SignalQueue signals;
  std::vector<Children::Ending> endings;
  {
    std::vector<std::array<File, 2>> inputs;
    Children children;
    const pid_t launcher = getpid();
    std::fflush(nullptr);
    for (int index = 0; index < std::ssize(programs); ++index) {
      const Program& program = programs[index];
      const int input = program.input.empty() ? -1 : inputs.emplace_back(filled_pipe(program.input))[0].descriptor();
      const pid_t pid = fork();
      if (pid < 0) throw RunError(fmt::format("cannot start {}: {}.", program.label, system_error_text()));
      if (pid == 0) {
        signals.release();
        become_child(program, launcher, input);
      }
      children.add(pid, index);
    }
    endings = children.wait(signals, longest_suspension);
  }
  if (signals.stop_repeated() || (signals.stop_signal() != 0 && !endings.empty())) die_of(signals.stop_signal());
  return endings.empty() ? int{kExitDone} : report_ending(endings, programs);
}

Program over_ssh(const Program& program, const std::string& host, const std::vector<std::string>& ssh_options) {
  // The braces make the shell read all of it before any runs.
  std::string script = fmt::format("{{\ncd {} || exit\n", shell_word(std::filesystem::current_path().string()));
  for (const auto& [name, value] : program.variables) {
    script += fmt::format("export {}\n", shell_word(fmt::format("{}={}", name, value)));
  }
  script += "exec 3<&0\n";
  for (const std::string& word : program.words) script += shell_word(word) + ' ';
  script +=
      "</dev/null 3<&- &\n"
      "job=$!\n"
      "(read -r _ <&3; kill $job) >/dev/null 2>&1 &\n"
      "reader=$!\n"
      "wait $job\n"
      "status=$?\n"
      "kill $reader 2>/dev/null\n"
      "exit $status\n"
      "}\n";

  std::vector<std::string> words{"ssh", "-o", "BatchMode=yes"};
  words.insert(words.end(), ssh_options.begin(), ssh_options.end());
  words.insert(words.end(), {host, "sh"});
  return {.label = program.label, .words = std::move(words), .input = std::move(script)};
}

std::string shell_word(std::string_view text) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=/.,:@%";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string_view::npos) return std::string(text);
  std::string word = "'";
  for (const char symbol : text) word += symbol == '\'' ? std::string("'\\''") : std::string(1, symbol);
  return word + "'";
}

}  // namespace shardfit
