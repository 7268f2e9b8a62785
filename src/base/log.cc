#include "base/log.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "base/events.h"
#include "base/redaction.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::string_view kClearLine = "\r\x1b[K";

void emit(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

void log_labelled(std::string_view label, int color, std::string_view message) {
  const bool colored = stderr_is_terminal() && !environment("NO_COLOR");
  log_line(colored ? fmt::format("\x1b[1;{}m{}:\x1b[0m {}", color, label, message)
                   : fmt::format("{}: {}", label, message));
}

}  // namespace

bool stderr_is_terminal() { return isatty(STDERR_FILENO) == 1 && environment("TERM") != "dumb"; }

void log_line(std::string_view message) {
  emit(fmt::format("{}{}\n", stderr_is_terminal() ? kClearLine : "", redacted(message)));
}
void log_note(std::string_view message) { log_labelled("note", 36, message); }

void log_warning(std::string_view message) {
  publish_event(EventKind::kWarning, message);
  log_labelled("warning", 33, message);
}

// A listener raises the error in its own way.
void log_error(std::string_view message) {
  if (!publish_event(EventKind::kError, message)) log_labelled("error", 31, message);
}

void show_status(std::string_view line) {
  if (!stderr_is_terminal()) return;
  const std::string text = redacted(line);
  winsize window{};
  const int width = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  std::size_t end = 0;
  for (int column = 0; end < text.size(); ++end) {
    if ((text[end] & 0xC0) != 0x80 && ++column >= width) break;
  }
  emit(fmt::format("{}{}", kClearLine, text.substr(0, end)));
}

}  // namespace shardfit
