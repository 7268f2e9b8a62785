// The two ways through JSON text: nlohmann's parser behind one builder of values, and one lexer for text that is cut,
// mended or patched without being parsed.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

namespace shardfit {

class JsonFault : public std::runtime_error {
 public:
  JsonFault(const std::string& reason, std::size_t at) : std::runtime_error(reason), offset(at) {}
  explicit JsonFault(const std::string& limit) : std::runtime_error(limit), is_limit(true) {}

  std::size_t offset = 0;  // Of the byte at fault: the text's size if it ends too soon.
  bool is_limit = false;   // The text may be valid, but breaks a rule or kMaxJsonDepth.
};

struct JsonRules {
  bool comments = false;
  bool unique_keys = false;
  bool few_keys = false;  // At most 100,000 in an object, where whoever looks one up searches them all.
  // A number that Python would not write back as it is spelled, such as 1.50 or an integer beyond 64 bits, keeps its
  // characters, as a binary value.
  bool spellings = false;
};

// Within kMaxJsonDepth, in linear time. Throws JsonFault.
Json parse_json_text(std::string_view text, JsonRules rules);

// In linear time; adding keys one by one takes the square of their number. As in Python, a repeated key keeps its first
// place and takes its last value.
using JsonMembers = std::vector<std::pair<std::string, Json>>;
Json object_of(JsonMembers members);

std::string python_float(double value);  // Its repr().

// The cause within the text of nlohmann's exception.
std::string_view json_error_cause(std::string_view what);

// What `text`, which is not empty, starts with: a string in either kind of quotes, a comment (#, // or /* */), or else
// one byte. A string that is not closed ends with its line.
std::string_view json_token(std::string_view text);

// The size of the object, array or string that `text` starts with, or std::string_view::npos if it goes on.
std::size_t size_of_json_value(std::string_view text);

}  // namespace shardfit
