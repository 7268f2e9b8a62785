#include "tuning/targets.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/text.h"
#include "tuning/expert_adapters.h"
#include "tuning/modules.h"
#include "tuning/saved_adapter.h"

namespace shardfit {
namespace {

using Matcher = std::function<bool(const std::string& module)>;

std::vector<TensorSpec> tensors_and_head(const ModelSpec& spec) {
  std::vector<TensorSpec> tensors = spec.all_tensors();
  if (spec.has_output && !spec.head) tensors.push_back(head_tensor(spec));
  return tensors;
}

void add_matches(const ModelSpec& spec, const std::string& target, const Matcher& matches, std::set<std::string>& found,
                 ExpertTargets& experts) {
  std::vector<TensorSpec> linear;
  bool any = experts.add(matches);
  for (const TensorSpec& tensor : tensors_and_head(spec)) {
    if (tensor.shape.size() != 2 || (tensor.role != Role::kOutside && !is_linear(tensor))) continue;
    if (is_linear(tensor)) linear.push_back(tensor);
    const std::string module = module_of(spec.name_in_language_model(tensor.name));
    if (!matches(module)) continue;
    if (!is_linear(tensor)) {
      throw UserError(
          fmt::format("the LoRA target {} matches {}, and shardfit puts no adapter on the embedding or the head. Train "
                      "it whole instead, with additional_target or --modules_to_save {}.",
                      in_quotes(target), module, last_part(module)));
    }
    found.insert(tensor.name);
    any = true;
  }
  if (any) return;
  const std::vector<std::string> names = short_names(linear);
  throw UserError(fmt::format("the LoRA target {} matches no linear layer.{} This model has: {}, named like {}.",
                              in_quotes(target), did_you_mean(target, names), join(names),
                              module_of(spec.name_in_language_model(linear.front().name))));
}

void add_parameter(const ModelSpec& spec, const std::string& target, std::set<std::string>& found,
                   ExpertTargets& experts) {
  bool any = experts.add([&target](const std::string& name) { return is_called(name, target); }, /*old_names=*/false);
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (!is_linear(tensor) || !is_called(spec.name_in_language_model(tensor.name), target)) continue;
    found.insert(tensor.name);
    any = true;
  }
  if (any) return;
  throw UserError(
      fmt::format("target_parameters: {} names no matrix of this model. Those of experts are mlp.experts.gate_up_proj "
                  "and mlp.experts.down_proj.",
                  in_quotes(target)));
}

std::set<std::string> find_modules(const ModelSpec& spec, const TuningSettings& settings, ExpertTargets& experts) {
  std::set<std::string> found;
  if (const std::string& regex = settings.lora_target_regex; !regex.empty()) {
    const NamePattern pattern(regex, "target_regex");
    const Matcher matches = [&pattern](const std::string& module) { return pattern.matches(module); };
    add_matches(spec, regex, matches, found, experts);
    return found;
  }
  bool all = settings.lora_targets.empty();
  bool routers = false;
  for (const std::string& target : settings.lora_targets) {
    const Matcher matches = [&target](const std::string& module) { return is_called(module, target); };
    if (target == "all" || target == "all-linear") {
      all = true;
    } else if (target == "all-router") {
      routers = true;
    } else {
      add_matches(spec, target, matches, found, experts);
    }
  }
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (is_linear(tensor) && (tensor.router ? routers : all)) found.insert(tensor.name);
  }
  if (found.empty() && routers)
    throw UserError("the LoRA target all-router matches nothing: this model has no experts.");
  return found;
}

}  // namespace

std::map<std::string, int64_t> find_targets(const ModelSpec& spec, const TuningSettings& settings) {
  ExpertTargets experts(spec);
  std::set<std::string> matrices = find_modules(spec, settings, experts);
  for (const std::string& target : settings.lora_parameters) add_parameter(spec, target, matrices, experts);
  std::map<std::string, int64_t> found = experts.found();
  for (const std::string& matrix : matrices) found[matrix] = 1;
  return found;
}

std::vector<std::string> checked_whole_modules(const ModelSpec& spec, const std::vector<std::string>& modules) {
  std::vector<std::string> checked;
  const auto add = [&checked](const std::vector<TensorSpec>& tensors) {
    for (std::string& name : short_names(tensors)) checked.push_back(std::move(name));
  };
  for (const std::string& module : modules) {
    const std::vector<std::string> named = modules_ending(spec, {module}, [](const TensorSpec&) { return true; });
    if (module == "all-embedding") {
      add({spec.embedding, spec.positions.value_or(spec.embedding)});
    } else if (module == "all-norm") {
      std::vector<TensorSpec> norms = spec.all_tensors();
      std::erase_if(norms,
                    [](const auto& tensor) { return tensor.shape.size() > 1 || !tensor.name.ends_with(".weight"); });
      add(norms);
    } else if (!named.empty()) {
      checked.insert(checked.end(), named.begin(), named.end());
    } else if (module == "lm_head" || is_called(spec.head_module, module)) {
      if (spec.has_output) add({head_tensor(spec)});  // An embedding model has left its head out.
    } else {
      const std::vector<std::string> names = short_names(tensors_and_head(spec));
      throw UserError(fmt::format("there is no module {} to train whole.{} This model has: {}.", in_quotes(module),
                                  did_you_mean(module, names), join(names)));
    }
  }
  return checked;
}

std::vector<std::string> modules_ending(const ModelSpec& spec, const std::vector<std::string>& endings,
                                        const std::function<bool(const TensorSpec&)>& counts) {
  std::vector<std::string> modules;
  for (const TensorSpec& tensor : tensors_and_head(spec)) {
    if (!counts(tensor)) continue;
    const std::string name = "." + spec.name_in_language_model(tensor.name);
    for (const std::string& ending : endings) {
      const std::size_t at = ending.empty() ? std::string::npos : name.find(ending + ".", 1);
      if (at == std::string::npos) continue;
      const std::size_t begin = name.rfind('.', at) + 1;
      std::string module = name.substr(begin, at + ending.size() - begin);
      if (std::ranges::find(modules, module) == modules.end()) modules.push_back(std::move(module));
    }
  }
  return modules;
}

std::set<std::string> tensors_within(const ModelSpec& spec, const std::vector<std::string>& modules) {
  std::set<std::string> found;
  for (const TensorSpec& tensor : tensors_and_head(spec)) {
    const std::string name = "." + spec.name_in_language_model(tensor.name);
    const auto encloses = [&name](const std::string& module) {
      return name.find("." + module + ".") != std::string::npos;
    };
    if (std::ranges::any_of(modules, encloses)) found.insert(tensor.name);
  }
  return found;
}

}  // namespace shardfit
