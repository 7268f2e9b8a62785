// Messages for the user. All go to stderr, each in one write, so that lines of different ranks do not mix.
#pragma once

#include <string_view>

namespace shardfit {

void log_line(std::string_view message);
void log_note(std::string_view message);
void log_warning(std::string_view message);
void log_error(std::string_view message);

bool stderr_is_terminal();

// On a terminal, draws a line that the next message or status replaces; cut to the terminal's width. Elsewhere,
// nothing.
void show_status(std::string_view line);

}  // namespace shardfit
