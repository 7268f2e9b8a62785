#include "tuning/tower_tuning.h"

#include "arch/tower.h"
#include "base/error.h"

namespace shardfit {
namespace {

// Never kDeepStack, which each dialect counts with one of the others.
ModelPart part_in_job(const ModelSpec& spec, const TuningSettings& settings, const std::string& tensor) {
  const ModelPart part = spec.tower ? spec.tower->part_of(tensor) : ModelPart::kLanguage;
  if (part != ModelPart::kDeepStack) return part;
  return settings.deepstack_is_merger ? ModelPart::kMerger : ModelPart::kTower;
}

}  // namespace

bool is_in_frozen_part(const ModelSpec& spec, const TuningSettings& settings, const std::string& tensor) {
  if (spec.wrapper_type.empty()) return false;  // The peers ignore these keys too.
  const ModelPart part = part_in_job(spec, settings, tensor);
  if (part == ModelPart::kLanguage) return settings.freeze_language;
  return part == ModelPart::kTower ? settings.freeze_tower : settings.freeze_merger;
}

bool is_in_merger(const ModelSpec& spec, const TuningSettings& settings, const std::string& tensor) {
  return part_in_job(spec, settings, tensor) == ModelPart::kMerger;
}

void choose_tower_rates(const Job& job, TunedModel& model) {
  const TowerSpec* tower = model.spec.used_tower();
  if (tower == nullptr) return;
  const TuningSettings& settings = job.tuning;
  for (const TensorSpec& tensor : tower->all_tensors()) {
    const std::optional<double>& rate =
        is_in_merger(model.spec, settings, tensor.name) ? settings.merger_lr : settings.tower_lr;
    if (!rate) continue;
    if (job.optimizer.learning_rate <= 0) {
      throw UserError(
          "vit_lr and aligner_lr follow the schedule of learning_rate, which is 0. Raise it, and set "
          "freeze_llm to keep the language model as it is.");
    }
    const double factor = *rate / job.optimizer.learning_rate;
    model.tuning.rates[tensor.name] = factor;
    if (!model.tuning.adapters.contains(tensor.name)) continue;
    for (const char half : {'A', 'B'}) model.tuning.rates[adapter_tensor(tensor.name, half)] = factor;
  }
}

}  // namespace shardfit
