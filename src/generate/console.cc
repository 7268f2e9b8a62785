#include "generate/console.h"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr Bytes kLongestMessage = mib(16);
constexpr std::string_view kByteOrderMark = "\uFEFF";

std::atomic<bool> was_interrupted = false;

}  // namespace

Console::Console() : interactive_(isatty(STDIN_FILENO) == 1), shows_on_terminal_(isatty(STDOUT_FILENO) == 1) {}

// Appends a line without its end. Returns whether there was one.
bool Console::read_line(std::string_view prompt, std::string& message) {
  if (interactive_) fmt::print(stderr, "{}", prompt);
  ++line_;
  const std::size_t before = message.size();
  int letter = 0;
  while ((letter = std::getchar()) != EOF && letter != '\n') {
    if (std::ssize(message) >= kLongestMessage.count) {
      throw UserError(fmt::format("standard input, line {}: a message has more than {}. Give one message a line.",
                                  line_, format_bytes(kLongestMessage)));
    }
    message += static_cast<char>(letter);
  }
  if (std::ferror(stdin) != 0) throw UserError("cannot read standard input: " + system_error_text() + ".");
  if (letter == EOF && interactive_) fmt::print(stderr, "\n");
  if (letter == EOF && message.size() == before) return false;
  if (message.size() > before && message.back() == '\r') message.pop_back();
  if (line_ == 1 && message.starts_with(kByteOrderMark)) message.erase(0, kByteOrderMark.size());
  return true;
}

std::optional<std::string> Console::read_message() {
  for (std::string message; read_line("> ", message); message.clear()) {
    while (message.ends_with('\\')) {
      message.back() = '\n';
      if (!read_line(". ", message)) message.pop_back();
      if (std::feof(stdin) != 0) break;
    }
    if (!trim(message).empty()) return message;
  }
  return std::nullopt;
}

Console::Interruptible::Interruptible(const Console& console) : active_(console.interactive()) {
  was_interrupted = false;
  if (!active_) return;
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { was_interrupted = true; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;  // A second Ctrl-C does end it, as during a long prompt.
  sigaction(SIGINT, &action, nullptr);
}

Console::Interruptible::~Interruptible() {
  if (active_) std::signal(SIGINT, SIG_DFL);
}

bool Console::Interruptible::interrupted() { return was_interrupted; }

}  // namespace shardfit
