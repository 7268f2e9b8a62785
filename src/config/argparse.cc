#include "config/argparse.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

namespace shardfit::config {
namespace {

void put_config_first(std::vector<std::string>& arguments) {
  constexpr std::string_view kJoined = "--config=";
  auto word = std::ranges::find_if(
      arguments, [&](const std::string& each) { return each == "--config" || each.starts_with(kJoined); });
  if (word == arguments.end()) return;
  if (word->starts_with(kJoined)) {
    word->erase(0, kJoined.size());
  } else if (word + 1 == arguments.end() || word[1].starts_with("--")) {
    return;
  } else {
    word = arguments.erase(word);
  }
  std::rotate(arguments.begin(), word, word + 1);
}

}  // namespace

std::vector<std::string> keys_starting_with(std::string name, const KeyTable& keys) {
  std::ranges::replace(name, '-', '_');
  std::array<std::set<std::string>, 2> found;  // By their current names, and by older ones.
  for (auto each = keys.by_name.lower_bound(name); each != keys.by_name.end() && each->first.starts_with(name);
       ++each) {
    found.at(each->first == each->second.name ? 0 : 1).emplace(each->second.name);
  }
  const std::set<std::string>& best = found[0].empty() ? found[1] : found[0];
  return {best.begin(), best.end()};
}

std::vector<std::string> spell_out(std::vector<std::string> arguments, const KeyTable& keys, Problems& problems) {
  put_config_first(arguments);
  for (std::string& word : arguments) {
    if (!word.starts_with("--")) continue;
    const std::string name = word.substr(2, word.find('=') - 2);
    const std::vector<std::string> whole = keys_starting_with(name, keys);
    if (keys.find(name) != nullptr || whole.size() != 1) continue;
    problems.notes.push_back(fmt::format("--{} is taken for --{}.", name, whole.front()));
    word.replace(2, name.size(), whole.front());
  }
  return arguments;
}

}  // namespace shardfit::config
