#include "arch/model_spec.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "arch/experts.h"
#include "arch/family.h"
#include "arch/missing_parts.h"
#include "arch/tower.h"
#include "arch/wrapper.h"
#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

const Family& family_of(const ConfigFile& config) {
  std::string type = config.text("model_type", "");
  // Some models that bring their own code leave the type to that, and name their class after it.
  if (const std::vector<std::string> classes =
          type.empty() ? config.texts("architectures") : std::vector<std::string>();
      !classes.empty() && config.has("auto_map")) {
    type = lower(classes.front().substr(0, classes.front().find("For")));
  }
  const std::vector<Family>& families = all_families();
  const auto family = std::ranges::find(families, type, &Family::model_type);
  if (family != families.end()) return *family;
  std::vector<std::string> known;
  known.reserve(families.size());
  for (const Family& other : families) known.emplace_back(other.model_type);
  const std::string key = config.full_name("model_type");
  std::string problem = type.empty() ? key + " is missing" : fmt::format("unknown {} {}", key, in_quotes(type));
  if (const std::vector<std::string> parts = missing_parts(config); !type.empty() && !parts.empty()) {
    problem =
        fmt::format("{} {} cannot be trained, because shardfit lacks {}", key, in_quotes(type), join(parts, " and "));
  }
  throw UserError(config.about(fmt::format("{}. Choose a model of one of these types: {}.", problem, join(known))));
}

// Those that transformers heeds in every family.
void read_common_keys(const ConfigFile& config, ModelSpec& spec) {
  read_quantization(config, spec);
  if (!config.flag("is_causal", true)) forbid_training(config, spec, "is_causal is false. Use a causal model");
  if (config.section("per_layer_config")) {
    forbid_training(config, spec, "per_layer_config gives some layers settings of their own. Use a model without it");
  }
  if (config.has("configuration_files")) {
    forbid_training(config, spec, "configuration_files names other configs. Put the newest in this one's place");
  }
  if (const std::string usual = "model.safetensors"; config.text("transformers_weights", usual) != usual) {
    forbid_training(config, spec,
                    "transformers_weights names the file of the weights. Load the model in transformers, save it to a "
                    "new folder, and use that");
  }
}

// A claim that only the weight files can confirm, so an unknown name is no error.
void read_stored_dtype(const ConfigFile& config, ModelSpec& spec) {
  const std::string name = config.text("dtype", config.text("torch_dtype", ""));
  if (name == "float32") spec.stored_dtype = DType::kFloat32;
  if (name == "bfloat16") spec.stored_dtype = DType::kBFloat16;
  if (name == "float16") spec.stored_dtype = DType::kFloat16;
}

}  // namespace

std::string ModelSpec::prefix_of_layer(int64_t layer) const { return fmt::format("{}{}.", layer_prefix, layer); }

std::vector<TensorSpec> ModelSpec::tensors_of_layer(int64_t layer) const {
  std::vector<TensorSpec> tensors = describe(blocks[layer]).tensors;
  std::ranges::stable_sort(tensors, {}, &TensorSpec::role);
  const std::string prefix = prefix_of_layer(layer);
  for (TensorSpec& tensor : tensors) tensor.name.insert(0, prefix);
  return tensors;
}

std::vector<TensorSpec> ModelSpec::all_tensors() const {
  std::vector<TensorSpec> tensors = reads_images ? tower->all_tensors() : std::vector<TensorSpec>();
  tensors.push_back(embedding);
  if (positions) tensors.push_back(*positions);
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (TensorSpec& tensor : tensors_of_layer(layer)) tensors.push_back(std::move(tensor));
  }
  tensors.insert(tensors.end(), final_norm.begin(), final_norm.end());
  if (head) tensors.push_back(*head);
  if (score) tensors.insert(tensors.end(), score->tensors.begin(), score->tensors.end());
  return tensors;
}

bool ModelSpec::is_score(const std::string& tensor) const {
  return score && std::ranges::count(score->tensors, tensor, &TensorSpec::name) > 0;
}

// A prompt's positions must not depend on its answer, and a recurrence cannot go on in two ways.
bool ModelSpec::shares_prompts() const {
  return !prefix_end_id && !long_rotary &&
         std::ranges::none_of(blocks, [](const BlockSpec& block) { return describe(block).recurrent; });
}

int64_t ModelSpec::parameters() const {
  const std::vector<TensorSpec> tensors = all_tensors();
  return std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&TensorSpec::elements));
}

std::string ModelSpec::name_in_language_model(const std::string& name) const {
  if (is_score(name)) return name;
  if (const auto own = tower ? tower->own_name(name) : std::nullopt) return "model." + *own;
  if (const std::size_t at = name.find(head_module); at != std::string::npos) return name.substr(at);
  return with_new_experts_module(name.starts_with(stored_prefix) ? base_prefix + name.substr(stored_prefix.size())
                                                                 : name);
}

std::string ModelSpec::name_in_base_model(const std::string& name) const {
  if (auto own = tower ? tower->own_name(name) : std::nullopt) return *std::move(own);
  const std::string full = name_in_language_model(name);
  return full.starts_with(base_prefix) ? decoder_module + full.substr(base_prefix.size()) : full;
}

std::string ModelSpec::name_under(const std::string& prefix, const std::string& name) const {
  if (name.starts_with(base_prefix)) return prefix + name.substr(base_prefix.size());
  return prefix == "language_model.model." ? "language_model." + name : name;
}

void ModelSpec::store_under(const std::string& prefix) {
  const auto rename = [&](std::string& name) { name = name_under(prefix, name_in_language_model(name)); };
  rename(embedding.name);
  rename(layer_prefix);
  for (TensorSpec& tensor : final_norm) rename(tensor.name);
  if (positions) rename(positions->name);
  if (head) rename(head->name);
  stored_prefix = prefix;
}

ModelSpec read_model_spec(const Path& config_json) { return read_model_spec(ConfigFile(config_json)); }

ModelSpec read_model_spec(const ConfigFile& whole) {
  const std::optional<ConfigFile> decoder = unwrap(whole);
  const ConfigFile& config = decoder ? *decoder : whole;
  const Family& family = family_of(config);
  ModelSpec spec{.model_type = std::string(family.model_type)};
  read_common_keys(config, spec);
  family.read(config, spec);
  read_stored_dtype(config, spec);
  spec.stored_prefix = spec.base_prefix;
  if (decoder) {
    read_common_keys(whole, spec);
    read_stored_dtype(whole, spec);
    spec.wrapper_type = whole.text("model_type", "");
    wrap(spec);
    read_tower(whole, config, spec);
  }
  SHARDFIT_ASSERT(std::ssize(spec.blocks) == spec.layers);
  if (spec.parameters() > kMaxParameters) {
    throw UserError(config.about(fmt::format("these sizes make {} parameters, and the limit is {}. Correct them.",
                                             with_commas(spec.parameters()), with_commas(kMaxParameters))));
  }
  return spec;
}

}  // namespace shardfit
