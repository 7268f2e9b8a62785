#include "templates/thought.h"

#include "base/text.h"

namespace shardfit {

std::string_view ThoughtWords::open_mark() const { return trim(open); }
std::string_view ThoughtWords::close_mark() const { return trim(close); }

std::string_view ThoughtWords::after(std::string_view text) const {
  const std::size_t at = text.rfind(close_mark());
  return at == std::string_view::npos ? text : text.substr(at + close_mark().size());
}

}  // namespace shardfit
