#include "tuning/router_loss.h"

#include <fmt/core.h>

#include "arch/experts.h"
#include "arch/family.h"
#include "base/error.h"

namespace shardfit {

void choose_router_loss(const TuningSettings& settings, TunedModel& model) {
  const std::vector<ExpertsSpec*> layers = branches_of<ExpertsSpec>(model.spec);
  const double weight = settings.router_loss.value_or(layers.empty() ? 0 : layers.front()->own_router_loss);
  if (weight == 0) return;
  if (layers.empty()) {
    model.notes.emplace_back("this model has no experts, so the weight of the router's auxiliary loss has no effect.");
    return;
  }
  if (layers.front()->rule.sigmoid) {
    throw UserError(
        fmt::format("{} has no auxiliary loss for its router, in transformers either: a fixed bias keeps its experts "
                    "in balance. Remove moe_aux_loss_coef or router_aux_loss_coef.",
                    model.spec.model_type));
  }
  model.tuning.router_loss = weight;
  if (settings.router_loss) return;
  model.notes.push_back(
      fmt::format("config.json sets output_router_logits, so the loss includes {} times the router's auxiliary loss. "
                  "`moe_aux_loss_coef: 0` leaves it out.",
                  weight));
}

}  // namespace shardfit
