// Access tokens and passwords, which no message and no file may repeat.
#pragma once

#include <string>
#include <utility>

namespace shardfit {

// A text that cannot be formatted or turned into JSON by accident.
class Secret {
 public:
  Secret() = default;
  explicit Secret(std::string text) : text_(std::move(text)) {}

  bool empty() const { return text_.empty(); }
  const std::string& reveal() const { return text_; }  // Only for the service that it is meant for.

 private:
  std::string text_;
};

}  // namespace shardfit
