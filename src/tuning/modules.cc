#include "tuning/modules.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

Pattern compile(const std::string& regex, const std::string& place) {
  try {
    return {fmt::format("\\A(?:{})\\z", regex), Pattern::Syntax::kRegex, place};
  } catch (const UserError&) {
    throw UserError(fmt::format("{}: {} is not a valid regular expression. Correct it.", place, in_quotes(regex)));
  }
}

}  // namespace

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

std::string last_part(const std::string& module) { return module.substr(module.rfind('.') + 1); }

bool is_called(std::string_view module, std::string_view name) {
  return module.ends_with(name) && (module.size() == name.size() || module[module.size() - name.size() - 1] == '.');
}

bool is_linear(const TensorSpec& tensor) { return tensor.role == Role::kMatrix; }

std::vector<std::string> short_names(const std::vector<TensorSpec>& tensors) {
  std::vector<std::string> names;
  for (const TensorSpec& tensor : tensors) {
    std::string name = last_part(module_of(tensor.name));
    if (std::ranges::find(names, name) == names.end()) names.push_back(std::move(name));
  }
  return names;
}

NamePattern::NamePattern(const std::string& regex, std::string place)
    : place_(std::move(place)), pattern_(compile(regex, place_)) {}

bool NamePattern::matches(const std::string& name) const {
  bool found = false;
  try {
    pattern_.for_each_match(name, [&found](std::size_t /*begin*/, std::size_t /*end*/) { found = true; });
  } catch (const UserError&) {
    throw UserError(fmt::format("{}: the regular expression takes too long on {}. Simplify it.", place_, name));
  }
  return found;
}

}  // namespace shardfit
