// Finding and joining the texts of a row.
#pragma once

#include <string>
#include <string_view>

namespace shardfit {

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// What keeps two texts from running together: a newline, unless one is empty or white space is already between them.
inline std::string_view gap_between(std::string_view first, std::string_view second) {
  const auto is_space = [](char letter) { return contains(" \t\n\r", {&letter, 1}); };
  return first.empty() || second.empty() || is_space(first.back()) || is_space(second.front()) ? "" : "\n";
}

inline void append_apart(std::string& text, std::string_view more) {
  text.append(gap_between(text, more)).append(more);
}

}  // namespace shardfit
