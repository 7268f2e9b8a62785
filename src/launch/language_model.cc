#include "launch/language_model.h"

#include <cstdlib>

#include "base/text.h"
#include "launch/module.h"

namespace shardfit {

std::unique_ptr<LanguageModel> load_language_model(const PreparedJob& prepared, const InferencePlan& plan) {
  // A token takes hundreds of short parallel regions. By default a thread spins for milliseconds at the end of each, so
  // on a busy machine, where the thread that it waits for has no core, a token would take a second.
  if (!environment("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "10000", /*replace=*/0);
  void* entry = engine_symbol(plan.hardware.kind, "shardfit_load_model");
  return std::unique_ptr<LanguageModel>(reinterpret_cast<decltype(&shardfit_load_model)>(entry)(prepared, plan));
}

}  // namespace shardfit
