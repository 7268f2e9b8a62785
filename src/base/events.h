// What a run tells the program that started it, such as the Python package, beside what it prints.
//
// That program names a SOCK_SEQPACKET descriptor in SHARDFIT_EVENT_SOCKET. An event is one packet, so those of
// different ranks do not mix: its kind, a newline and its text.
#pragma once

#include <string_view>

namespace shardfit {

enum class EventKind {
  kError,
  kWarning,
  kText,       // What the command would have printed without --json.
  kOutputDir,  // Where a run's files go.
  kLog,        // An entry of log_history, as JSON.
};

// Whether a listener got it.
bool publish_event(EventKind kind, std::string_view text);

// If there is a listener, this process gets SIGTERM when the thread that started it ends.
void end_with_listener();

}  // namespace shardfit
