#include "tuning/freezing.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "arch/description.h"
#include "arch/experts.h"
#include "arch/tower.h"
#include "base/error.h"
#include "base/text.h"
#include "tuning/modules.h"
#include "tuning/tower_tuning.h"

namespace shardfit {
namespace {

void require_among(const std::string& module, const std::set<std::string>& known, std::string_view key) {
  if (known.contains(module)) return;
  const std::vector<std::string> names(known.begin(), known.end());
  throw UserError(fmt::format("{}: this model has no such module as {}.{} Choose from: {}.", key, in_quotes(module),
                              did_you_mean(module, names), join(names)));
}

// Writes the tensors of the decoder's layers, or of the tower's, from `next` on.
void list_layers(const ModelSpec& spec, std::vector<TensorSpec>::iterator next) {
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const std::vector<std::string>& first = spec.blocks[layer].listed_first;
    std::vector<TensorSpec> tensors = describe(spec.blocks[layer]).tensors;
    std::ranges::stable_sort(tensors, {}, [&first](const TensorSpec& tensor) {
      return std::ranges::find_if(first, [&](const std::string& start) { return tensor.name.starts_with(start); });
    });
    for (TensorSpec& tensor : tensors) tensor.name.insert(0, spec.prefix_of_layer(layer));
    next = std::ranges::move(tensors, next).out;
  }
}

// As model.parameters() lists them.
std::vector<TensorSpec> in_transformers_order(const ModelSpec& spec) {
  std::vector<TensorSpec> listed = spec.all_tensors();
  if (const TowerSpec* tower = spec.used_tower()) {
    list_layers(tower->stack, listed.begin() + std::ssize(tower->describe_stem().tensors));
  }
  list_layers(spec, std::find_if(std::ranges::find(listed, spec.embedding.name, &TensorSpec::name), listed.end(),
                                 [](const TensorSpec& tensor) { return tensor.role != Role::kOutside; }));
  std::erase_if(listed, [](const TensorSpec& tensor) { return tensor.role == Role::kConstant; });
  return listed;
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

std::vector<std::string> names_matching(const ModelSpec& spec, const std::string& regex, const std::string& key) {
  if (regex.empty()) return {};
  const NamePattern pattern(".*(?:" + regex + ").*", key);
  std::vector<std::string> names;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (pattern.matches(spec.name_in_language_model(tensor.name))) names.push_back(tensor.name);
  }
  if (!names.empty()) return names;
  throw UserError(fmt::format("{}: {} is in no weight's name. Correct or remove it: names look like {}.", key,
                              in_quotes(regex), spec.name_in_language_model(spec.tensors_of_layer(0)[0].name)));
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
  for (const BlockSpec& block : spec.blocks) {
    for (const TensorSpec& tensor : describe(block).tensors) {
      const std::string module = tensor.name.substr(0, tensor.name.find('.'));
      inside.insert({module, with_new_experts_module(module)});
    }
  }
  std::set<std::string> outside;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role == Role::kOutside) outside.insert(last_part(module_of(tensor.name)));
  }
  for (const std::string& module : settings.trained_modules) require_among(module, inside, "freeze_trainable_modules");
  for (const std::string& module : settings.trained_whole) require_among(module, outside, "freeze_extra_modules");

  // Any name that contains one of these is trained, so "norm" takes in the norms of all layers. A layer goes by its
  // whole prefix, because experts have numbers too. As in LLaMA-Factory, a tower's blocks go by the layers' numbers.
  std::vector<std::string> parts = settings.trained_whole;
  std::vector<std::string> tower_parts = parts;
  const std::vector<std::string> modules =
      settings.trained_modules.empty() ? std::vector<std::string>{"all"} : settings.trained_modules;
  const int64_t count = settings.trained_layers;
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (count > 0 ? spec.layers - layer > count : layer + count >= 0) continue;
    for (const std::string& module : modules) {
      const std::string rest = module == "all" ? "" : with_new_experts_module(module);
      parts.push_back(spec.prefix_of_layer(layer) + rest);
      tower_parts.push_back(fmt::format(".{}.{}", layer, rest));
    }
  }
  const TowerSpec* tower = spec.used_tower();
  std::set<std::string> frozen;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const std::string name = with_new_experts_module(tensor.name);
    const auto in_name = [&name](const std::string& part) { return name.find(part) != std::string::npos; };
    const bool in_tower = tower != nullptr && tower->own_name(tensor.name).has_value();
    const bool is_named =
        std::ranges::any_of(in_tower ? tower_parts : parts, in_name) || is_in_merger(spec, settings, tensor.name);
    if (!is_named || is_in_frozen_part(spec, settings, tensor.name)) frozen.insert(tensor.name);
  }
  return frozen;
}

std::set<std::string> frozen_by_prefixes(const ModelSpec& spec, const TuningSettings& settings,
                                         int64_t unused_elements) {
  if (spec.tower && !spec.reads_images) {  // The ratio and the names are about the whole model, also in a job on text.
    ModelSpec whole = spec;
    whole.reads_images = true;
    std::set<std::string> of_whole = frozen_by_prefixes(whole, settings, unused_elements);
    for (const TensorSpec& tensor : spec.tower->all_tensors()) of_whole.erase(tensor.name);
    return of_whole;
  }
  std::set<std::string> frozen;
  if (settings.frozen_ratio > 0) {
    auto left = static_cast<int64_t>((spec.parameters() + unused_elements) * settings.frozen_ratio);
    for (const TensorSpec& tensor : in_transformers_order(spec)) {
      left -= tensor.elements();
      if (left >= 0) frozen.insert(tensor.name);
    }
    // To transformers a stack is one tensor, however the files have it.
    for (const Stack& stack : stacks_of(spec)) {
      if (frozen.contains(stack.stored.back().name)) continue;
      for (const TensorSpec& tensor : stack.stored) frozen.erase(tensor.name);
    }
  }
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (is_in_frozen_part(spec, settings, tensor.name)) frozen.insert(tensor.name);
  }
  for (auto& name : names_starting(spec, settings.frozen_prefixes, "freeze_parameters")) {
    frozen.insert(std::move(name));
  }
  for (auto& name : names_matching(spec, settings.frozen_regex, "freeze_parameters_regex")) {
    frozen.insert(std::move(name));
  }
  for (const auto& name : names_starting(spec, settings.trained_prefixes, "trainable_parameters")) {
    frozen.erase(name);
  }
  for (const auto& name : names_matching(spec, settings.trained_regex, "trainable_parameters_regex")) {
    frozen.erase(name);
  }
  return frozen;
}

void check_frozen_together(const ModelSpec& spec, const std::set<std::string>& frozen) {
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const BlockDescription block = describe(spec.blocks[layer]);
    const std::string prefix = spec.prefix_of_layer(layer);
    for (const TensorSlot& slot : block.slots) {
      std::vector<TensorSpec> tensors;
      tensors.reserve(slot.pieces.size());
      for (const TensorSlot::Piece& piece : slot.pieces) tensors.push_back({prefix + block.tensors[piece.tensor].name});
      check_alike(tensors, frozen);
    }
  }
  check_alike(spec.final_norm, frozen);
  if (const TowerSpec* tower = spec.used_tower()) check_frozen_together(tower->stack, frozen);
}

}  // namespace shardfit
