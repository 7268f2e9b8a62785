// The machines and GPUs that the `deepspeed` command's hostfile, --include and --exclude describe.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

struct Host {
  std::string name;
  std::vector<int> slots;  // One rank each. On a machine with GPUs, their numbers.
};

std::vector<int> first_slots(int count);

// Lines of "NAME slots=N". Throws UserError.
std::vector<Host> parse_hostfile(std::string_view text, const std::string& source);

// `choice` is as in "node1:0,2@node2", where a name alone means all its slots. Throws UserError.
std::vector<Host> choose_slots(std::vector<Host> hosts, std::string_view choice, bool exclude);

}  // namespace shardfit
