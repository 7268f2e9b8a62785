#include "tuning/expert_adapters.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "tuning/modules.h"
#include "weights/expert_files.h"

namespace shardfit {
namespace {

std::string router_of(const ModelSpec& spec, const ExpertsSpec& experts) {
  return fmt::format("{}{}.{}.weight", spec.prefix_of_layer(experts.layer), experts.module, experts.router);
}

}  // namespace

ExpertTargets::ExpertTargets(const ModelSpec& spec) : spec_(spec), stacks_(stacks_of(spec)), named_(stacks_.size()) {}

bool ExpertTargets::add(const std::function<bool(const std::string&)>& matches, bool old_names) {
  bool any = false;
  for (std::size_t i = 0; i < stacks_.size(); ++i) {
    const ExpertsSpec& experts = stacks_[i].experts;
    const bool is_in = stacks_[i].id == ExpertsSpec::kIn;
    const std::string name = module_of(spec_.name_in_language_model(stacks_[i].whole.name));
    const auto as_split = [&](int matrix) {
      const std::string& own = experts.split_names.at(matrix);
      return old_names && experts.peft_knows_split_names &&
             (matches(fmt::format("{}.{}", module_of(name), own)) ||
              matches(fmt::format("{}.0.{}", module_of(name), own)));
    };
    const bool gate = is_in && as_split(0);
    const bool up = is_in && as_split(1);
    const bool whole = matches(name) || (!is_in && as_split(2));
    const bool with_shared =
        old_names && !experts.peft_knows_split_names && !experts.shared.empty() &&
        matches(fmt::format("{}.{}.{}", module_of(module_of(name)), experts.shared, is_in ? "up_proj" : "down_proj"));
    Named& named = named_[i];
    named = {named.whole || (whole && !with_shared), named.gate || gate, named.up || up,
             named.with_shared || (whole && with_shared)};
    any |= whole || gate || up;
  }
  return any;
}

std::map<std::string, int64_t> ExpertTargets::found() const {
  std::map<std::string, int64_t> found;
  for (std::size_t i = 0; i < stacks_.size(); ++i) {
    const Named& named = named_[i];
    if (named.gate != named.up && !named.whole) {
      const auto& names = stacks_[i].experts.split_names;
      throw UserError(fmt::format(
          "the LoRA targets have {} but not {}, and in the experts the two are one matrix. Name both, or neither.",
          names.at(named.gate ? 0 : 1), names.at(named.gate ? 1 : 0)));
    }
    const bool follows_in = stacks_[i].id == ExpertsSpec::kOut && named.with_shared && named_[i - 1].whole;
    if (named.whole || named.gate || follows_in) found[stacks_[i].whole.name] = named.gate && named.up ? 2 : 1;
  }
  return found;
}

StoredTensor StackAdapterTensor::in_memory(const StoredTensor& in_file) const {
  return interleaved > 0 ? transposed(in_file, interleaved) : in_file;
}

std::vector<StackAdapterTensor> stack_adapter_pair(const Stack& stack, int64_t rank, bool inner) {
  const TensorSpec& whole = stack.whole;
  const int64_t experts = whole.shape[0];
  const std::string wrapper = module_of(module_of(whole.name)) + (inner ? ".base_layer.weight" : ".weight");
  return {{{adapter_tensor(whole.name, 'A'), {experts * rank, whole.shape[whole.transposed ? 1 : 2]}},
           adapter_tensor(wrapper, 'A')},
          {{adapter_tensor(whole.name, 'B'), {whole.shape[whole.transposed ? 2 : 1], rank * experts}},
           adapter_tensor(wrapper, 'B'),
           experts}};
}

std::vector<StackAdapterTensor> stack_adapter_tensors(const ModelSpec& spec, const Tuning& tuning) {
  std::vector<StackAdapterTensor> tensors;
  if (tuning.adapters.empty()) return tensors;
  const std::vector<Stack> stacks = stacks_of(spec);
  for (std::size_t i = 0; i < stacks.size(); ++i) {
    const auto adapter = tuning.adapters.find(stacks[i].whole.name);
    if (adapter == tuning.adapters.end()) continue;
    const bool inner = stacks[i].id == ExpertsSpec::kIn && tuning.adapters.contains(stacks[i + 1].whole.name);
    std::ranges::move(stack_adapter_pair(stacks[i], adapter->second.rank, inner), std::back_inserter(tensors));
  }
  return tensors;
}

std::vector<std::string> target_parameters(const ModelSpec& spec, const Tuning& tuning) {
  std::map<std::string, std::vector<std::string>> adapted;  // By the name within a layer.
  std::size_t layers = 0;
  for (const Stack& stack : stacks_of(spec)) {
    const auto add = [&](const std::string& tensor, const std::string& parameter) {
      if (!tuning.adapters.contains(tensor)) return;
      const std::string name = spec.name_in_base_model(parameter);
      adapted[name.substr(name.rfind(std::string(kExpertsModule) + "."))].push_back(name);
    };
    add(stack.whole.name, module_of(stack.whole.name));
    if (stack.id != ExpertsSpec::kIn) continue;
    add(router_of(spec, stack.experts), router_of(spec, stack.experts));
    ++layers;
  }
  std::vector<std::string> targets;
  for (const auto& [within, names] : adapted) {
    if (names.size() == layers) targets.push_back(within);
    if (names.size() < layers) targets.insert(targets.end(), names.begin(), names.end());
  }
  return targets;
}

void check_expert_adapters(const ModelSpec& spec, const Tuning& tuning) {
  if (const std::vector<std::string> targets = target_parameters(spec, tuning);
      !targets.empty() && tuning.dropout > 0) {
    throw UserError(
        fmt::format("lora_dropout is {}, but an adapter on {} can have no dropout, as in PEFT. Set lora_dropout to 0, "
                    "or leave the experts and the router out of the targets.",
                    tuning.dropout, targets.front()));
  }
  for (const Stack& stack : stacks_of(spec)) {
    const bool whole_experts = !tuning.frozen.contains(stack.stored.front().name);
    if (whole_experts ||
        (!stack.experts.preference.empty() && !tuning.frozen.contains(router_of(spec, stack.experts)))) {
      throw UserError(
          fmt::format("this model's {} cannot be trained whole beside adapters. Make them LoRA targets, or "
                      "use freeze or full tuning.",
                      whole_experts ? "experts" : "routers"));
    }
  }
}

}  // namespace shardfit
