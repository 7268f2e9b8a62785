// How a template writes the reasoning that opens an answer.
#pragma once

#include <string>
#include <string_view>

namespace shardfit {

enum class Thinking {
  kNone,
  kAlways,  // Earlier answers lose their thoughts when only the last is learned.
  kHybrid,  // Also, an answer without a thought gets an empty one.
};

struct ThoughtWords {
  std::string open = "<think>\n";
  std::string close = "\n</think>\n\n";
  std::string empty = "<think>\n\n</think>\n\n";
  std::string removed;  // Assembly::kJoined: in place of an earlier answer's thought.

  // The marks that show a thought, whatever the white space around them.
  std::string_view open_mark() const;
  std::string_view close_mark() const;

  // What follows the last thought in `text`: all of it, if there is none.
  std::string_view after(std::string_view text) const;
};

}  // namespace shardfit
