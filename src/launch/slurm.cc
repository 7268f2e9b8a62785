#include "launch/slurm.h"

#include "base/text.h"

namespace shardfit {

std::optional<std::string> first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == ']') return std::nullopt;
    if (list.front() != '[') {
      host += list.front();
      list.remove_prefix(1);
      continue;
    }
    const std::size_t close = list.find(']');
    const std::size_t number_end = list.find_first_not_of("0123456789", 1);
    if (close == std::string_view::npos || number_end == 1 || list.find_first_of("-,]") != number_end)
      return std::nullopt;
    host += list.substr(1, number_end - 1);
    list.remove_prefix(close + 1);
  }
  if (host.empty()) return std::nullopt;
  return host;
}

std::optional<std::vector<int>> slurm_tasks_per_node(std::string_view list, int tasks) {
  std::vector<int> counts;
  for (const std::string& entry : split_list(list)) {
    const std::size_t open = entry.ends_with(')') ? entry.find("(x") : std::string::npos;
    const int64_t count = parse_integer(entry.substr(0, open)).value_or(0);
    const int64_t nodes =
        open == std::string::npos ? 1 : parse_integer(entry.substr(open + 2, entry.size() - open - 3)).value_or(0);
    if (count < 1 || nodes < 1 || count > tasks / nodes) return std::nullopt;
    counts.insert(counts.end(), nodes, static_cast<int>(count));
    tasks -= static_cast<int>(count * nodes);
  }
  if (tasks != 0) return std::nullopt;
  return counts;
}

}  // namespace shardfit
