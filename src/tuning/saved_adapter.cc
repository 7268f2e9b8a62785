#include "tuning/saved_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "arch/tower.h"
#include "base/error.h"
#include "base/text.h"
#include "tuning/expert_adapters.h"
#include "tuning/modules.h"
#include "tuning/targets.h"
#include "weights/expert_files.h"

namespace shardfit {
namespace {

constexpr std::string_view kKeyPrefix = "base_model.model.";
constexpr std::string_view kRemedy = "Give the model that this adapter was trained on.";

void erase_part(std::string& name, std::string_view part) {
  if (const std::size_t at = name.find(part); at != std::string::npos) name.erase(at, part.size() - 1);
}

// The tensors of an adapter's file, from which those that the model has a place for are taken one by one.
class AdapterFile {
 public:
  explicit AdapterFile(const Path& folder) : path_(folder / kAdapterWeightsFile) {
    std::error_code absent;
    if (const Path old = folder / "adapter_model.bin"; !exists(path_, absent) && exists(old, absent)) path_ = old;
    for (auto& [key, entry] : read_weight_file(path_)) {
      // After a resize PEFT saves, beside a module that was trained whole, its original and a second copy.
      if (key.find(".original_module.") != std::string::npos) continue;
      std::string name = key.starts_with(kKeyPrefix) ? key.substr(kKeyPrefix.size()) : key;
      erase_part(name, ".modules_to_save.");
      erase_part(name, ".vision_model.");  // Before transformers 5.
      entries_.emplace(with_new_experts_module(std::move(name)), std::move(entry));
    }
  }

  const StoredEntry* find(const ModelSpec& spec, const std::string& tensor) const {
    const auto found = locate(spec, tensor);
    return found == entries_.end() ? nullptr : &found->second;
  }

  void take(const ModelSpec& spec, const TensorSpec& tensor, WeightIndex& into) {
    const auto found = locate(spec, tensor.name);
    if (found == entries_.end()) refuse(fmt::format("the file lacks {}. Save the adapter again.", tensor.name));
    const StoredEntry& entry = found->second;
    if (entry.shape != tensor.shape) {
      refuse(fmt::format("tensor {} has shape [{}], but the model and {} imply [{}]. {}", in_quotes(entry.name, 200),
                         fmt::join(entry.shape, ", "), kAdapterConfigFile, fmt::join(tensor.shape, ", "), kRemedy));
    }
    into[tensor.name] = entry.tensor;
    entries_.erase(found);
  }

  bool has_tensors_of(const TowerSpec& tower) const {
    return std::ranges::any_of(entries_, [&tower](const auto& entry) {
      return entry.first.find(tower.module) != std::string::npos ||
             entry.first.find(tower.merger_module) != std::string::npos;
    });
  }

  void ignore(const std::string& name) { entries_.erase(name); }

  void expect_nothing_left(const ModelSpec& spec) const {
    for (const auto& [name, entry] : entries_) {
      if (name.find(".lora_embedding_") != std::string::npos || name.starts_with(spec.head_module + ".lora_")) {
        refuse(fmt::format(
            "tensor {} is an adapter on the embedding or the head, which shardfit does not support. Merge it into its "
            "model first, with PEFT's merge_and_unload(), and use the result.",
            in_quotes(entry.name, 200)));
      }
    }
    if (entries_.empty()) return;
    refuse(fmt::format("tensor {} belongs to no part of this {} model. {}",
                       in_quotes(entries_.begin()->second.name, 200), spec.model_type, kRemedy));
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw UserError(fmt::format("{}: {}", path_.string(), problem));
  }

 private:
  using Entries = std::map<std::string, StoredEntry>;

  Entries::const_iterator locate(const ModelSpec& spec, const std::string& tensor) const {
    const std::string name = spec.name_in_language_model(tensor);
    // The last two are those of a decoder beside a vision tower: before transformers 4.52, and when loaded alone.
    for (const std::string& spelled :
         {name, spec.name_in_base_model(tensor), spec.name_under("language_model.model.", name),
          spec.name_under("model.", name)}) {
      if (const auto found = entries_.find(spelled); found != entries_.end()) return found;
    }
    return entries_.end();
  }

  Path path_;
  Entries entries_;
};

// The value of rank_pattern or alpha_pattern for each module.
class PatternValues {
 public:
  PatternValues(const ModulePatterns& patterns, double fallback, const Path& folder) : fallback_(fallback) {
    for (const auto& [pattern, value] : patterns) {
      patterns_.emplace_back(NamePattern("(.*\\.)?(" + pattern + ")", folder / kAdapterConfigFile), value);
    }
  }

  // Adds the module to `exceptions` unless it has the usual value.
  double of(const ModelSpec& spec, const std::string& matrix, ModulePatterns& exceptions) const {
    const std::string module = module_of(spec.name_in_language_model(matrix));
    for (const auto& [pattern, value] : patterns_) {
      if (!pattern.matches(module)) continue;
      if (value != fallback_) exceptions.emplace_back(module_of(spec.name_in_base_model(matrix)), value);
      return value;
    }
    return fallback_;
  }

 private:
  std::vector<std::pair<NamePattern, double>> patterns_;
  double fallback_;
};

// Under transformers 4 each expert's three matrices had adapters of their own. Those of gate and up become one of twice
// the rank, whose B is block-diagonal. Returns the rank and the alpha, if the file has such adapters on this stack.
std::optional<std::pair<int64_t, double>> take_split_adapters(AdapterFile& file, const ModelSpec& spec,
                                                              const Stack& stack, SavedAdapter& saved) {
  ExpertsSpec split = stack.experts;
  split.fused = false;
  std::vector<TensorSpec> matrices = split.stored_stack(stack.id, spec.hidden);
  for (TensorSpec& matrix : matrices) matrix.name.insert(0, spec.prefix_of_layer(split.layer));
  if (file.find(spec, adapter_tensor(matrices.front().name, 'A')) == nullptr) return std::nullopt;
  const int64_t rank = saved.config.rank;
  std::array<std::vector<StoredTensor>, 2> halves;
  for (const TensorSpec& matrix : matrices) {
    const std::vector<TensorSpec> pair = adapter_pair(matrix, rank);
    for (const int half : {0, 1}) {
      WeightIndex taken;
      file.take(spec, pair[half], taken);
      halves.at(half).push_back(taken.begin()->second);
    }
  }
  const int64_t parts = std::ssize(matrices) / split.count;
  saved.pairs[adapter_tensor(stack.whole.name, 'A')] = stacked(halves[0], matrices[0].shape[1], 1);
  saved.pairs[adapter_tensor(stack.whole.name, 'B')] = stacked(halves[1], rank, parts);
  // The same scale.
  return std::pair(rank * parts, saved.config.alpha * std::pow(parts, saved.config.rank_stabilized ? 0.5 : 1));
}

// The names that the file gives the stack's adapter, if it has one. Where a layer has only one, its shape tells which.
std::vector<StackAdapterTensor> find_stack_adapter(const AdapterFile& file, const ModelSpec& spec, const Stack& stack,
                                                   int64_t rank) {
  for (const bool inner : {true, false}) {
    std::vector<StackAdapterTensor> pair = stack_adapter_pair(stack, rank, inner);
    const StoredEntry* a = file.find(spec, pair[0].peft_name);
    const StoredEntry* b = file.find(spec, pair[1].peft_name);
    if (a == nullptr) continue;
    const bool fits = b != nullptr && a->shape == pair[0].tensor.shape && b->shape == pair[1].tensor.shape;
    if (stack.id == ExpertsSpec::kIn ? inner || fits : !inner) return pair;
  }
  return {};
}

void take_stack_adapters(AdapterFile& file, const ModelSpec& spec, const PatternValues& ranks,
                         const PatternValues& alphas, bool has_patterns, SavedAdapter& saved) {
  LoraConfig& config = saved.config;
  for (const Stack& stack : stacks_of(spec)) {
    const std::string& name = stack.whole.name;
    if (const auto split = take_split_adapters(file, spec, stack, saved)) {
      if (has_patterns) {
        file.refuse(
            "its experts have adapters of their own, with a rank_pattern or an alpha_pattern. Merge it into its "
            "model first, with PEFT's merge_and_unload(), and use the result.");
      }
      saved.adapters[name] = config.adapter(split->first, split->second);
      if (split->first == config.rank) continue;
      config.rank_pattern.emplace_back(module_of(spec.name_in_base_model(name)), split->first);
      config.alpha_pattern.emplace_back(module_of(spec.name_in_base_model(name)), split->second);
      continue;
    }
    const auto rank = static_cast<int64_t>(ranks.of(spec, name, config.rank_pattern));
    for (const StackAdapterTensor& half : find_stack_adapter(file, spec, stack, rank)) {
      WeightIndex taken;
      file.take(spec, {half.peft_name, half.tensor.shape}, taken);
      saved.pairs[half.tensor.name] = half.in_memory(taken.begin()->second);
      if (half.interleaved > 0)
        saved.adapters[name] = config.adapter(rank, alphas.of(spec, name, config.alpha_pattern));
    }
  }
}

void adopt_vocabulary(const AdapterFile& file, ModelSpec& spec) {
  for (const std::string& name : {spec.embedding.name, head_tensor(spec).name}) {
    const StoredEntry* entry = file.find(spec, name);
    if (entry == nullptr || entry->shape.size() != 2 || entry->shape[1] != spec.hidden) continue;
    spec.vocabulary = spec.embedding.shape[0] = std::max(spec.vocabulary, entry->shape[0]);
    if (spec.head) spec.head->shape[0] = spec.vocabulary;
  }
}

}  // namespace

TensorSpec head_tensor(const ModelSpec& spec) {
  if (spec.head) return *spec.head;
  const std::string name = spec.head_module + ".weight";
  // Beside a vision tower, files may hold the head under the decoder's prefix.
  return {spec.decoder_module.empty() ? name : spec.name_under(spec.stored_prefix, name), spec.embedding.shape};
}

SavedAdapter read_adapter(const Path& folder, ModelSpec& spec) {
  SavedAdapter saved{read_lora_config(folder)};
  LoraConfig& config = saved.config;
  const bool has_patterns = !config.rank_pattern.empty() || !config.alpha_pattern.empty();
  const PatternValues ranks(std::exchange(config.rank_pattern, {}), config.rank, folder);
  const PatternValues alphas(std::exchange(config.alpha_pattern, {}), config.alpha, folder);
  AdapterFile file(folder);
  adopt_vocabulary(file, spec);
  spec.reads_images |= spec.tower && file.has_tensors_of(*spec.tower);

  std::vector<TensorSpec> tensors = spec.all_tensors();
  if (!spec.has_output) file.ignore(spec.head_module + ".weight");
  if (spec.has_output && !spec.head) tensors.push_back(head_tensor(spec));
  for (const TensorSpec& tensor : tensors) {
    if (file.find(spec, tensor.name) != nullptr) file.take(spec, tensor, saved.whole);
    if (!is_linear(tensor) || file.find(spec, adapter_tensor(tensor.name, 'A')) == nullptr) continue;
    const auto rank = static_cast<int64_t>(ranks.of(spec, tensor.name, config.rank_pattern));
    saved.adapters[tensor.name] = config.adapter(rank, alphas.of(spec, tensor.name, config.alpha_pattern));
    for (const TensorSpec& half : adapter_pair(tensor, rank)) file.take(spec, half, saved.pairs);
  }
  take_stack_adapters(file, spec, ranks, alphas, has_patterns, saved);
  file.expect_nothing_left(spec);
  saved.whole.merge(index_score_file(folder, spec));
  // The file shows how the release of PEFT that saved it matched the names.
  const std::set<std::string> named = tensors_within(spec, config.trained_whole);
  config.trained_whole = modules_ending(spec, config.trained_whole, [&](const TensorSpec& tensor) {
    return named.contains(tensor.name) || saved.whole.contains(tensor.name);
  });
  if (saved.adapters.empty()) file.refuse("the file holds no LoRA matrices. Save the adapter again.");
  return saved;
}

}  // namespace shardfit
