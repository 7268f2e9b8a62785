#include "base/error.h"

#include <fmt/core.h>

namespace shardfit {

ExitStatus exit_status(const std::exception& error) {
  if (dynamic_cast<const UserError*>(&error) != nullptr) return kExitBadInput;
  if (dynamic_cast<const DoesNotFit*>(&error) != nullptr) return kExitDoesNotFit;
  return kExitFailed;
}

void invariant_broken(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("{}:{}: expected {}. This is a bug in shardfit.", file, line, condition));
}

}  // namespace shardfit
