#include "launch/engine.h"

#include <fmt/core.h>

#include "base/error.h"
#include "hardware/gpu_probe.h"
#include "launch/module.h"

namespace shardfit {

void check_engine_runs(const Hardware& node) {
  constexpr int kBuiltFor = SHARDFIT_CUDA_MAJOR;  // 0: no CUDA.
  constexpr int kOldestCardOfCuda13 = 75;
  if (node.kind != DeviceKind::kCuda) return;
  constexpr std::string_view kRemedy = "torch (see docs/install.md), or give --device cpu.";
  if (kBuiltFor == 0) throw UserError(fmt::format("this build has no CUDA. Build with a CUDA build of {}", kRemedy));
  if (const int driver = visible_gpus().cuda_major; driver > 0 && driver < kBuiltFor) {
    throw UserError(
        fmt::format("this build needs CUDA {0}, but the NVIDIA driver has only CUDA {1}. Update the driver, build with "
                    "a CUDA {1} build of {2}",
                    kBuiltFor, driver, kRemedy));
  }
  for (const RankHardware& card : node.ranks) {
    if (kBuiltFor >= 13 && card.compute_capability < kOldestCardOfCuda13) {
      throw UserError(fmt::format("CUDA {} has no code for the {}. Build with a CUDA 12.6 build of {}", kBuiltFor,
                                  card.name, kRemedy));
    }
  }
}

void run_engine(DeviceKind kind, const RankRequest& request) {
  reinterpret_cast<decltype(&shardfit_train_rank)>(engine_symbol(kind, "shardfit_train_rank"))(request);
}

}  // namespace shardfit
