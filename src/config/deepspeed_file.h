// A DeepSpeed configuration, with every key accounted for: kept for deepspeed.cc, listed as without effect, or refused.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/problems.h"

namespace shardfit::config {

class DeepSpeedFile {
 public:
  // `root` is a map.
  DeepSpeedFile(const Value& root, Problems& problems);

  // By dotted path, which is also the value's name. Null if it is absent or null. A block comes without its items.
  const Value* find(std::string_view path) const;
  // The same, but also null for "auto".
  const Value* literal(std::string_view path) const;

  // Each name once, without its block's.
  const std::vector<std::string>& without_effect() const { return without_effect_; }
  void add_without_effect(std::string_view name);

 private:
  void read_block(const Value& block, const std::string& prefix, Problems& problems);
  void read_entry(Value value, const std::string& prefix, Problems& problems);

  std::map<std::string, Value, std::less<>> values_;
  std::vector<std::string> without_effect_;
};

}  // namespace shardfit::config
