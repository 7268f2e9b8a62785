#include "launch/hosts.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int kMostSlots = 1024;

}  // namespace

std::vector<int> first_slots(int count) {
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

std::vector<Host> parse_hostfile(std::string_view text, const std::string& source) {
  std::vector<Host> hosts;
  std::set<std::string> names;
  std::istringstream lines{std::string(text)};
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    std::istringstream words(line.substr(0, line.find('#')));
    std::string name;
    std::string slots;
    if (!(words >> name)) continue;
    words >> slots;
    const int64_t count = slots.starts_with("slots=") ? parse_integer(slots.substr(6)).value_or(0) : 0;
    // ssh would take a name with a dash in front for an option.
    if (count < 1 || count > kMostSlots || name.starts_with('-')) {
      throw UserError(fmt::format("{}:{}: expected a line such as \"node1 slots=8\", with 1 to {} slots, but found {}.",
                                  source, number, with_commas(kMostSlots), in_quotes(trim(line))));
    }
    if (!names.insert(name).second) {
      throw UserError(fmt::format("{}:{}: {} is listed twice. Remove one line.", source, number, in_quotes(name)));
    }
    hosts.push_back({name, first_slots(static_cast<int>(count))});
  }
  if (hosts.empty()) throw UserError(source + ": it names no host. Write lines such as \"node1 slots=8\".");
  return hosts;
}

std::vector<Host> choose_slots(std::vector<Host> hosts, std::string_view choice, bool exclude) {
  const char* option = exclude ? "--exclude" : "--include";
  std::map<std::string, std::vector<int>> named;
  for (const std::string& item : split_list(choice, '@')) {
    const std::size_t colon = item.find(':');
    const auto host = std::ranges::find(hosts, item.substr(0, colon), &Host::name);
    if (host == hosts.end()) {
      throw UserError(fmt::format("{}: there is no host {}. Name one from the hostfile, or without one, localhost.",
                                  option, in_quotes(item.substr(0, colon))));
    }
    std::vector<int>& slots = named[host->name];
    if (colon == std::string::npos) {
      slots = host->slots;
      continue;
    }
    for (const std::string& word : split_list(std::string_view(item).substr(colon + 1))) {
      const int64_t slot = parse_integer(word).value_or(-1);
      if (std::ranges::count(host->slots, slot) == 0) {
        throw UserError(fmt::format("{}: {} has no slot {}. Its slots are 0 to {}.", option, host->name,
                                    in_quotes(word), host->slots.back()));
      }
      slots.push_back(static_cast<int>(slot));
    }
  }
  for (Host& host : hosts) {
    std::erase_if(host.slots, [&](int slot) { return (std::ranges::count(named[host.name], slot) > 0) == exclude; });
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots.empty(); });
  if (hosts.empty()) throw UserError(fmt::format("{} {} leaves no slot to run on.", option, in_quotes(choice)));
  return hosts;
}

}  // namespace shardfit
