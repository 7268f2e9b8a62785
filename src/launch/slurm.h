// The compressed lists in Slurm's variables.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

// "gpu[07-09,12],cpu1" gives "gpu07", and "r[1-2]n[3-4]" gives "r1n3". Empty if the first entry is malformed.
std::optional<std::string> first_slurm_host(std::string_view list);

// "4(x2),3" gives 4, 4, 3. Empty if the list is malformed, or does not add up to `tasks`.
std::optional<std::vector<int>> slurm_tasks_per_node(std::string_view list, int tasks);

}  // namespace shardfit
