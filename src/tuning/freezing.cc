#include "tuning/freezing.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "tuning/modules.h"

namespace shardfit {
namespace {

void require_among(const std::string& module, const std::set<std::string>& known, std::string_view key) {
  if (known.contains(module)) return;
  const std::vector<std::string> names(known.begin(), known.end());
  throw UserError(fmt::format("{}: this model has no such module as {}.{} Choose from: {}.", key, in_quotes(module),
                              did_you_mean(module, names), join(names)));
}

// The order in which transformers lists a layer's modules, by the roles of their weights.
std::vector<Role> module_order(const ModelSpec& spec) {
  using enum Role;
  const auto has = [&spec](std::string_view start) {
    return std::ranges::any_of(spec.layer_tensors, [start](const auto& each) { return each.name.starts_with(start); });
  };
  if (!has("self_attn.")) return {kAttentionNorm, kQkv, kAttentionOut, kMlpNorm, kMlpIn, kMlpOut};
  std::vector order = {kQkv,    kAttentionOut,  kQueryNorm,         kKeyNorm, kMlpIn,
                       kMlpOut, kAttentionNorm, kAttentionPostNorm, kMlpNorm, kMlpPostNorm};
  if (has("self_attn.qkv_proj")) std::swap(order[0], order[1]);
  if (has("post_self_attn_layernorm")) std::swap(order[7], order[8]);
  return order;
}

// As model.parameters() lists them.
std::vector<TensorSpec> in_transformers_order(ModelSpec spec) {
  const std::vector<Role> order = module_order(spec);
  std::vector<TensorSpec> listed;
  for (const Role role : order) {
    for (const TensorSpec& weight : spec.layer_tensors) {
      if (weight.role != role) continue;
      for (const TensorSpec& tensor : spec.layer_tensors) {
        if (module_of(tensor.name) == module_of(weight.name)) listed.push_back(tensor);
      }
    }
  }
  SHARDFIT_ASSERT(listed.size() == spec.layer_tensors.size());
  spec.layer_tensors = std::move(listed);
  return spec.all_tensors();
}

std::vector<std::string> names_starting(const ModelSpec& spec, const std::vector<std::string>& prefixes,
                                        std::string_view key) {
  const std::vector<TensorSpec> tensors = spec.all_tensors();
  std::vector<std::string> names;
  for (const std::string& prefix : prefixes) {
    const std::size_t before = names.size();
    for (const TensorSpec& tensor : tensors) {
      if (spec.name_in_language_model(tensor.name).starts_with(prefix)) names.push_back(tensor.name);
    }
    // An embedding job has left the head out.
    if (names.size() > before || (!spec.has_output && prefix.starts_with(spec.head_module))) continue;
    throw UserError(fmt::format("{}: no weight's name starts with {}. Correct or remove it: names look like {}.", key,
                                in_quotes(prefix), spec.name_in_language_model(spec.tensors_of_layer(0)[0].name)));
  }
  return names;
}

void check_alike(const std::vector<TensorSpec>& tensors, const std::set<std::string>& frozen) {
  std::array<std::vector<std::string>, 2> by_state;
  for (const TensorSpec& tensor : tensors) by_state[frozen.contains(tensor.name) ? 0 : 1].push_back(tensor.name);
  if (by_state[0].empty() || by_state[1].empty()) return;
  throw UserError(
      fmt::format("the job would freeze {} but train {}. shardfit computes these as one, so freeze or train them "
                  "together: name the others too, or move the ratio a little.",
                  join(by_state[0]), join(by_state[1])));
}

}  // namespace

std::set<std::string> frozen_by_layers(const ModelSpec& spec, const TuningSettings& settings) {
  std::set<std::string> inside = {"all"};
  for (const TensorSpec& tensor : spec.layer_tensors) inside.insert(tensor.name.substr(0, tensor.name.find('.')));
  std::set<std::string> outside;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role == Role::kOther) outside.insert(last_part(module_of(tensor.name)));
  }
  for (const std::string& module : settings.trained_modules) require_among(module, inside, "freeze_trainable_modules");
  for (const std::string& module : settings.trained_whole) require_among(module, outside, "freeze_extra_modules");

  // Any name that contains one of these is trained, so "norm" takes in the norms of all layers.
  std::vector<std::string> parts = settings.trained_whole;
  const int64_t count = settings.trained_layers;
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (count > 0 ? spec.layers - layer > count : layer + count >= 0) continue;
    if (settings.trained_modules.empty()) parts.push_back(fmt::format(".{}.", layer));
    for (const std::string& module : settings.trained_modules) {
      parts.push_back(fmt::format(".{}.{}", layer, module == "all" ? "" : module));
    }
  }
  std::set<std::string> frozen;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const auto in_name = [&](const std::string& part) { return tensor.name.find(part) != std::string::npos; };
    if (std::ranges::none_of(parts, in_name)) frozen.insert(tensor.name);
  }
  return frozen;
}

std::set<std::string> frozen_by_prefixes(const ModelSpec& spec, const TuningSettings& settings,
                                         int64_t unused_elements) {
  std::set<std::string> frozen;
  if (settings.frozen_ratio > 0) {
    auto left = static_cast<int64_t>((spec.parameters() + unused_elements) * settings.frozen_ratio);
    for (const TensorSpec& tensor : in_transformers_order(spec)) {
      left -= tensor.elements();
      if (left >= 0) frozen.insert(tensor.name);
    }
  }
  for (auto& name : names_starting(spec, settings.frozen_prefixes, "freeze_parameters")) {
    frozen.insert(std::move(name));
  }
  for (const auto& name : names_starting(spec, settings.trained_prefixes, "trainable_parameters")) {
    frozen.erase(name);
  }
  return frozen;
}

void check_frozen_together(const ModelSpec& spec, const std::set<std::string>& frozen) {
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    std::map<Role, std::vector<TensorSpec>> by_role;
    for (const TensorSpec& tensor : spec.tensors_of_layer(layer)) by_role[tensor.role].push_back(tensor);
    for (const auto& [role, tensors] : by_role) check_alike(tensors, frozen);
  }
  check_alike(spec.final_norm, frozen);
}

}  // namespace shardfit
