#include "cuda/start_check.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "doctor/op_checks.h"
#include "ops/fused.h"

namespace shardfit {
namespace {

// On one line: a compiler's log has many.
std::string reason_of(const OpCheck& check) {
  return fmt::format("{} in {}: {}", check.op, name_of(check.type), check.failure.substr(0, check.failure.find('\n')));
}

}  // namespace

void check_ops_at_start(c10::Device device, const OpUse& job, int compute_capability) {
  if (environment("SHARDFIT_OP_CHECK") == "0") return;
  std::vector<std::string> switched_off;
  std::string first_reason;
  // One op's check may rest on another op, so a failure is final only once no kernel is left to blame.
  while (true) {
    std::vector<OpCheck> failed = check_ops_of(job, device, compute_capability);
    std::erase_if(failed, [](const OpCheck& check) { return check.passed(); });
    if (failed.empty()) break;
    const std::size_t before = switched_off.size();
    for (const OpCheck& check : failed) {
      if (!ops::fused::switch_off(check.op)) continue;
      switched_off.push_back(check.op);
      if (first_reason.empty()) first_reason = reason_of(check);
    }
    if (switched_off.size() > before) continue;
    // A kernel that faults leaves the context unusable, and so makes every later op fail.
    const std::string earlier = first_reason.empty() ? "" : ", after " + first_reason;
    throw RunError(
        fmt::format("{} does not compute as the CPU does ({}{}). `shardfit doctor` checks every op. "
                    "SHARDFIT_FUSED_KERNELS=0 leaves the fused kernels out, and SHARDFIT_OP_CHECK=0 this check.",
                    device.str(), reason_of(failed.front()), earlier));
  }
  if (switched_off.empty()) return;
  log_warning(
      fmt::format("{}: the fused kernels of {} are switched off ({}). ATen's operators take over, which costs "
                  "only speed.",
                  device.str(), join(switched_off), first_reason));
}

}  // namespace shardfit
