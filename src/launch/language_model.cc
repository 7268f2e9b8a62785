#include "launch/language_model.h"

#include "launch/module.h"

namespace shardfit {

std::unique_ptr<LanguageModel> load_language_model(const PreparedJob& prepared, const InferencePlan& plan) {
  void* entry = engine_symbol(plan.hardware.kind, "shardfit_load_model");
  return std::unique_ptr<LanguageModel>(reinterpret_cast<decltype(&shardfit_load_model)>(entry)(prepared, plan));
}

}  // namespace shardfit
