// Which of this machine's addresses the other ranks can reach.
#pragma once

#include <string>

namespace shardfit {

// The numeric address from which this machine would send to `host`; IPv4 if `host` has both kinds. Sends nothing to it.
// Throws RunError.
std::string local_address_toward(const std::string& host);

bool is_loopback(const std::string& numeric_address);

}  // namespace shardfit
