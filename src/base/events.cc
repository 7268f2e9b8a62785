#include "base/events.h"

#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <string>

#include "base/redaction.h"
#include "base/text.h"

namespace shardfit {
namespace {

int listener() {
  static const int descriptor = parse_integer(environment("SHARDFIT_EVENT_SOCKET").value_or("")).value_or(-1);
  return descriptor;
}

}  // namespace

bool publish_event(EventKind kind, std::string_view text) {
  if (listener() < 0) return false;
  constexpr std::array kNames = {"error\n", "warning\n", "text\n", "output_dir\n", "log\n"};
  const bool is_message = kind == EventKind::kError || kind == EventKind::kWarning;
  const std::string packet =
      kNames.at(static_cast<std::size_t>(kind)) + (is_message ? redacted(text) : std::string(text));
  while (send(listener(), packet.data(), packet.size(), MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

void end_with_listener() {
  if (listener() >= 0) prctl(PR_SET_PDEATHSIG, SIGTERM);
}

}  // namespace shardfit
