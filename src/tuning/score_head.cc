#include "tuning/score_head.h"

#include <cmath>

#include "arch/config_file.h"

namespace shardfit {

void give_score_head(ModelSpec& spec, bool in_model, const Path& model_folder) {
  const ConfigFile config(model_folder / "config.json");
  spec.head.reset();
  spec.has_output = false;
  if (in_model) {  // With the variance of transformers' normal draw.
    spec.score = {.tensors = {{"score.weight", {1, spec.hidden}}},
                  .initial_bound = std::sqrt(3.0) * config.non_negative("initializer_range", 0.02)};
    return;
  }
  const double dropout = config.non_negative("summary_dropout_prob", 0.1);
  if (dropout >= 1) config.reject("summary_dropout_prob", "must be below 1");
  spec.score = {.tensors = {{"v_head.summary.weight", {1, spec.hidden}}, {"v_head.summary.bias", {1}}},
                .file = kValueHeadFile,
                .dropout = dropout,
                .initial_bound = 1 / std::sqrt(static_cast<double>(spec.hidden))};
  for (const char* within : {"", "language_model."}) spec.unused_prefixes.push_back(within + spec.head_module + ".");
}

}  // namespace shardfit
