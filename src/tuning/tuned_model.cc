#include "tuning/tuned_model.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "tuning/expert_adapters.h"
#include "tuning/freezing.h"
#include "tuning/merged_adapters.h"
#include "tuning/modules.h"
#include "tuning/router_loss.h"
#include "tuning/saved_adapter.h"
#include "tuning/targets.h"
#include "tuning/tower_tuning.h"

namespace shardfit {
namespace {

// Returns whether they part a tied head from the embedding.
bool read_merged_adapters(const TuningSettings& settings, TunedModel& model) {
  const auto refuse = [](const Path& folder, const char* obstacle) {
    throw UserError(
        fmt::format("{}: {}. Run `shardfit export` first, to merge it into the model, and train from the result.",
                    folder.string(), obstacle));
  };
  if (!settings.adapters.empty() && settings.method != Method::kLora) {
    refuse(settings.adapters.front(), "only a LoRA job can start from an adapter");
  }
  bool unties = false;
  for (const Path& folder : settings.merged_adapters) {
    const int64_t vocabulary = model.spec.vocabulary;
    const LoraConfig& config = model.merged.emplace_back(read_adapter(folder, model.spec)).config;
    if (model.spec.vocabulary != vocabulary)
      refuse(folder, "this adapter enlarges the vocabulary, and is not the last");
    if (!config.keeps_tie) unties |= untie_if_trained(model.spec, config.trained_whole);
    model.notes.push_back(fmt::format("the adapter in {} is merged into the base weights.", folder.string()));
  }
  return unties;
}

void start_from_adapter(const Path& folder, const TuningInputs& inputs, TunedModel& model) {
  SavedAdapter saved = read_adapter(folder, model.spec);
  if (inputs.tokens > model.spec.vocabulary && saved.whole.contains(model.spec.embedding.name)) {
    throw UserError(
        fmt::format("{}: this adapter's embedding has {}, and the job's added tokens need {}. Run `shardfit export` "
                    "first, to merge it into the model, and train from the result.",
                    folder.string(), counted(model.spec.vocabulary, "row"), with_commas(inputs.tokens)));
  }
  grow_vocabulary(model.spec, inputs.tokens);
  model.untied = untie_if_trained(model.spec, saved.config.trained_whole);
  if (model.untied && saved.config.keeps_tie && !inputs.frozen) {
    throw UserError(
        fmt::format("{}: ensure_weight_tying is set, and shardfit would train the embedding and the head apart. Run "
                    "`shardfit export` first, to merge the adapter into the model, and train from the result.",
                    (folder / kAdapterConfigFile).string()));
  }
  if (!model.spec.head) saved.whole.erase(head_tensor(model.spec).name);  // The tied matrix once more.

  model.lora = std::move(saved.config);
  model.tuning.adapters = std::move(saved.adapters);
  for (const auto& [name, stored] : saved.whole) model.saved_frozen.insert(name);
  model.from_adapter = std::move(saved.pairs);
  model.from_adapter.merge(saved.whole);
  if (inputs.frozen) return;
  model.notes.push_back(
      fmt::format("training goes on from the adapter in {}. Its own settings apply, not the job's: rank {}, alpha {}, "
                  "dropout {}, {} adapted.",
                  folder.string(), model.lora.rank, model.lora.alpha, model.lora.dropout,
                  counted(std::ssize(model.tuning.adapters), "module")));
}

bool must_learn_tokens(const TuningInputs& inputs) {
  return inputs.tokens > 0 && !inputs.frozen && !inputs.resumes_frozen_embedding;
}

// The modules that hold the vectors of added tokens. Notes that they are trained.
std::vector<std::string> modules_for_tokens(const TensorSpec& head, TunedModel& model) {
  std::vector<std::string> modules = short_names({model.spec.embedding, head});
  model.notes.push_back(fmt::format("the job adds tokens, so it also trains {} whole.", join(modules, " and ")));
  return modules;
}

void start_afresh(const TuningSettings& settings, const TuningInputs& inputs, TunedModel& model) {
  ModelSpec& spec = model.spec;
  grow_vocabulary(spec, inputs.tokens);
  model.lora = {.rank = settings.lora_rank,
                .alpha = settings.lora_alpha,
                .dropout = settings.lora_dropout,
                .rank_stabilized = settings.rank_stabilized,
                .trained_whole = checked_whole_modules(spec, settings.trained_whole)};
  LoraConfig& lora = model.lora;
  if ((inputs.tokens > 0 && settings.trained_whole.empty()) ||
      (must_learn_tokens(inputs) && !tensors_within(spec, lora.trained_whole).contains(spec.embedding.name))) {
    for (const std::string& module : modules_for_tokens(spec.has_output ? head_tensor(spec) : spec.embedding, model)) {
      if (std::ranges::count(lora.trained_whole, module) == 0) lora.trained_whole.push_back(module);
    }
  }
  model.untied = untie_if_trained(spec, lora.trained_whole);

  const std::set<std::string> whole = tensors_within(spec, lora.trained_whole);
  std::map<std::string, int64_t> targets = find_targets(spec, settings);
  // A regular expression says for itself which parts it means.
  std::erase_if(targets, [&](const auto& target) {
    return settings.lora_target_regex.empty() && is_in_frozen_part(spec, settings, target.first);
  });
  if (targets.empty()) {
    throw UserError(
        spec.reads_images
            ? "every LoRA target lies in a part that the job freezes: the vision tower, its merger or the language "
              "model. Unfreeze it, or name other targets."
            : "the job freezes the language model, and has no images to train the vision tower on. Unfreeze it.");
  }
  for (const auto& [matrix, times] : targets) {
    if (whole.contains(matrix)) continue;
    const double alpha = lora.alpha * static_cast<double>(times);
    model.tuning.adapters[matrix] = lora.adapter(lora.rank * times, alpha);
    if (times == 1 || !lora.rank_pattern.empty()) continue;
    lora.rank_pattern = {{"experts.gate_up_proj", lora.rank * times}};
    lora.alpha_pattern = {{"experts.gate_up_proj", alpha}};
  }
  if (model.tuning.adapters.empty()) {
    throw UserError("every LoRA target is also trained whole, so no adapter is left. Use freeze or full tuning.");
  }
}

void tune_with_lora(const TuningSettings& settings, const TuningInputs& inputs, TunedModel& model) {
  if (settings.adapters.empty()) {
    start_afresh(settings, inputs, model);
  } else {
    start_from_adapter(settings.adapters.front(), inputs, model);
  }
  const ModelSpec& spec = model.spec;
  std::vector<std::string>& modules = model.lora.trained_whole;
  if (spec.score && spec.score->file.empty() && std::ranges::count(modules, "score") == 0)
    modules.emplace_back("score");
  model.tuning.dropout = model.lora.dropout;
  model.tuning.b_rate = settings.lora_b_rate;
  if (model.untied && !inputs.frozen) {
    model.notes.emplace_back("the embedding and the head are tied in this model. As in PEFT, they now go apart.");
  }

  const std::set<std::string> whole = tensors_within(spec, model.lora.trained_whole);
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (spec.is_score(tensor.name)) continue;
    if (!whole.contains(tensor.name) || model.tuning.adapters.contains(tensor.name)) {
      model.tuning.frozen.insert(tensor.name);
    }
  }
  if (spec.vocabulary != spec.stored_vocabulary) {
    model.saved_frozen.insert({spec.embedding.name, spec.head.value_or(spec.embedding).name});
  }
  std::erase_if(model.saved_frozen, [&model](const std::string& name) { return !model.tuning.frozen.contains(name); });
}

// Frozen tensors are all held in the stored type, which must not round those of an adapter.
void widen_stored_dtype(TunedModel& model) {
  if (!model.merged.empty()) model.spec.quantization.decoded = true;  // They are summed in fp32 while loading.
  for (const auto& [name, stored] : model.from_adapter) {
    if (model.tuning.frozen.contains(name) && stored.dtype != model.spec.stored_dtype) {
      model.spec.stored_dtype = DType::kFloat32;
    }
  }
}

}  // namespace

TunedModel tune_model(ModelSpec spec, const TuningSettings& settings, const TuningInputs& inputs) {
  TunedModel model{std::move(spec)};
  const bool untied_below = read_merged_adapters(settings, model);
  std::set<std::string>& frozen = model.tuning.frozen;
  if (settings.method == Method::kLora) {
    tune_with_lora(settings, inputs, model);
  } else {
    grow_vocabulary(model.spec, inputs.tokens);
    frozen = settings.method == Method::kFreeze ? frozen_by_layers(model.spec, settings)
                                                : frozen_by_prefixes(model.spec, settings, inputs.unused_elements);
  }
  std::erase_if(frozen, [&model](const std::string& name) { return model.spec.is_score(name); });
  model.untied |= untied_below;
  const TensorSpec& embedding = model.spec.embedding;
  if (settings.method == Method::kFreeze && must_learn_tokens(inputs) && frozen.contains(embedding.name)) {
    for (const std::string& name :
         tensors_within(model.spec, modules_for_tokens(model.spec.head.value_or(embedding), model))) {
      frozen.erase(name);
    }
  }

  const std::vector<TensorSpec> tensors = model.spec.all_tensors();
  if (inputs.frozen) {
    for (const TensorSpec& tensor : tensors) frozen.insert(tensor.name);
    model.tuning.dropout = 0;
  }
  widen_stored_dtype(model);
  if (inputs.frozen) return model;

  check_frozen_together(model.spec, frozen);
  if (settings.method == Method::kLora) check_expert_adapters(model.spec, model.tuning);
  choose_router_loss(settings, model);
  if (frozen.size() == tensors.size() && model.tuning.adapters.empty()) {
    throw UserError("the job freezes every weight, so nothing is left to train. Freeze less.");
  }
  if (inputs.tokens > 0 && frozen.contains(embedding.name)) {
    const std::string problem = fmt::format("the job adds tokens, but {} is frozen, so their vectors are not learned.",
                                            last_part(module_of(embedding.name)));
    if (must_learn_tokens(inputs)) {
      throw UserError(fmt::format("{} {}", problem,
                                  settings.adapters.empty()
                                      ? "Name it in trainable_parameters, or add no tokens."
                                      : "Run `shardfit export` first, to merge the adapter into the model, and train "
                                        "from the result."));
    }
    model.warnings.push_back(problem + " Start a new run to have them learned.");
  }
  return model;
}

bool untie_if_trained(ModelSpec& spec, const std::vector<std::string>& trained_whole) {
  if (spec.head || !spec.has_output) return false;
  const std::set<std::string> whole = tensors_within(spec, trained_whole);
  if (!whole.contains(spec.embedding.name) && !whole.contains(head_tensor(spec).name)) return false;
  spec.head = head_tensor(spec);
  return true;
}

WeightIndex index_base_weights(const Path& model_folder, ModelSpec spec, bool untied) {
  if (untied) spec.head.reset();
  WeightIndex index = index_weights(model_folder, spec);
  if (untied) index[head_tensor(spec).name] = index.at(spec.embedding.name);
  return index;
}

WeightIndex index_weights(const Path& model_folder, const TunedModel& model) {
  WeightIndex index = model.from_adapter;
  index.merge(with_adapters(index_base_weights(model_folder, model.spec, model.untied), model.spec, model.merged));
  return index;
}

}  // namespace shardfit
