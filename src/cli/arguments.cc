#include "cli/arguments.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

// As in a job's keys, a dash may stand for an underscore.
bool names(std::string_view argument, std::string_view name) {
  if (!argument.starts_with("--")) return false;
  std::string key(argument.substr(2, argument.find('=') - 2));
  std::ranges::replace(key, '-', '_');
  return key == name;
}

}  // namespace

bool take_flag(Arguments& arguments, std::string_view name) {
  return std::erase(arguments, fmt::format("--{}", name)) > 0;
}

std::optional<std::string> take_text(Arguments& arguments, std::string_view name) {
  const auto found = std::ranges::find_if(arguments, [name](const std::string& word) { return names(word, name); });
  if (found == arguments.end()) return std::nullopt;
  auto end = std::next(found);
  std::string text;
  if (const std::size_t equals = found->find('='); equals != std::string::npos) {
    text = found->substr(equals + 1);
  } else if (end != arguments.end() && !end->starts_with("--")) {
    text = *end++;
  }
  arguments.erase(found, end);
  return text;
}

Dialect take_dialect(Arguments& arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "sft" || first == "pt" || first == "rlhf" || first == "train") arguments.erase(arguments.begin());
  if (first == "rlhf") return Dialect::kSwiftRlhf;
  return first == "sft" ? Dialect::kSwift : first == "pt" ? Dialect::kSwiftPretrain : Dialect::kLlamaFactory;
}

int64_t take_number(Arguments& arguments, std::string_view name, int64_t least, int64_t most, int64_t absent) {
  const std::optional<std::string> text = take_text(arguments, name);
  if (!text) return absent;
  const auto number = parse_integer(*text);
  if (!number || *number < least || *number > most) {
    throw UserError(fmt::format("--{} is {}. Give a whole number from {} to {}.", name, in_quotes(*text),
                                with_commas(least), with_commas(most)));
  }
  return *number;
}

}  // namespace shardfit
