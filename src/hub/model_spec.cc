#include "hub/model_spec.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "hub/family.h"

namespace shardfit {
namespace {

struct Family {
  std::string_view model_type;
  void (*read)(const ConfigFile&, ModelSpec&);
  bool trainable;
};

constexpr std::array kFamilies = {
    Family{"llama", read_llama, true},      Family{"qwen2", read_qwen2, true}, Family{"chatglm", read_chatglm, false},
    Family{"mistral", read_mistral, false}, Family{"qwen", read_qwen, false},  Family{"qwen3", read_qwen3, false},
};

std::string model_types(bool trainable) {
  std::vector<std::string> names;
  for (const Family& family : kFamilies) {
    if (family.trainable == trainable) names.emplace_back(family.model_type);
  }
  return join(names);
}

const Family& family_of(const ConfigFile& config) {
  const std::string type = config.text("model_type", "");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == kFamilies.end()) {
    throw UserError(
        config.about(fmt::format("{}. Choose a model of a type that can be trained ({}) or planned ({}).",
                                 type.empty() ? "model_type is missing" : "unknown model_type " + in_quotes(type),
                                 model_types(true), model_types(false))));
  }
  return *family;
}

int64_t total_elements(const std::vector<TensorSpec>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&TensorSpec::elements));
}

}  // namespace

int64_t TensorSpec::elements() const { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

std::vector<TensorSpec> ModelSpec::tensors_of_layer(int64_t layer) const {
  std::vector<TensorSpec> tensors = layer_tensors;
  for (TensorSpec& tensor : tensors) tensor.name = fmt::format("{}{}.{}", layer_prefix, layer, tensor.name);
  return tensors;
}

std::vector<TensorSpec> ModelSpec::all_tensors() const {
  std::vector<TensorSpec> tensors = {embedding};
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (TensorSpec& tensor : tensors_of_layer(layer)) tensors.push_back(std::move(tensor));
  }
  tensors.insert(tensors.end(), final_norm.begin(), final_norm.end());
  if (head) tensors.push_back(*head);
  return tensors;
}

int64_t ModelSpec::parameters() const {
  return embedding.elements() + layers * total_elements(layer_tensors) + total_elements(final_norm) +
         (head ? head->elements() : 0);
}

ModelSpec read_model_spec(const Path& config_json) {
  const ConfigFile config(config_json);
  const Family& family = family_of(config);
  ModelSpec spec{.model_type = std::string(family.model_type)};
  if (!family.trainable) {
    forbid_training(config, spec,
                    fmt::format("its model_type is {}. Choose one of {}", spec.model_type, model_types(true)));
  }
  if (config.has("quantization_config")) {
    forbid_training(config, spec, "it is quantized (it has a quantization_config). Use its 16-bit release");
  }
  family.read(config, spec);
  std::ranges::stable_sort(spec.layer_tensors, {}, &TensorSpec::role);
  if (spec.parameters() > kMaxParameters) {
    throw UserError(config.about(fmt::format("these sizes make {} parameters, and the limit is {}. Correct them.",
                                             with_commas(spec.parameters()), with_commas(kMaxParameters))));
  }
  return spec;
}

}  // namespace shardfit
