#include "checkpoint/saved_weights.h"

#include <fmt/core.h>

#include <algorithm>

#include "checkpoint/fingerprint.h"
#include "checkpoint/output_folder.h"
#include "tuning/expert_adapters.h"
#include "tuning/saved_adapter.h"

namespace shardfit {
namespace {

WeightIndex index_foreign_adapter(const PreparedJob& prepared, const Path& checkpoint, const WeightIndex& base,
                                  std::string_view remedy) {
  ModelSpec spec = prepared.spec;
  SavedAdapter saved = read_adapter(checkpoint, spec);
  const auto alike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.rank == b.second.rank && a.second.scale == b.second.scale;
  };
  if (spec.vocabulary != prepared.spec.vocabulary ||
      !std::ranges::equal(saved.adapters, prepared.tuning.adapters, alike)) {
    throw UserError(
        fmt::format("{}: its adapter has other targets, or another rank, alpha or vocabulary, than the job's. {}",
                    checkpoint.string(), remedy));
  }
  WeightIndex index = std::move(saved.pairs);
  index.merge(saved.whole);
  index.insert(base.begin(), base.end());
  return index;
}

}  // namespace

WeightIndex index_own_weights(const PreparedJob& prepared, const Path& checkpoint, const Manifest& manifest) {
  std::map<std::string, StoredEntry> entries;
  for (const CheckedFile& file : manifest.files) {
    if (file.role == CheckedFile::Role::kWeights) entries.merge(read_weight_file(checkpoint / file.name));
  }
  const bool adapter = !prepared.tuning.adapters.empty();
  const std::vector<StackAdapterTensor> on_stacks = stack_adapter_tensors(prepared.spec, prepared.tuning);
  WeightIndex index;
  for (const TensorSpec& tensor : trained_tensors(prepared)) {
    const auto half = std::ranges::find(on_stacks, tensor.name, [](const auto& each) { return each.tensor.name; });
    const std::string& name = half == on_stacks.end() ? tensor.name : half->peft_name;
    const auto found = entries.find(adapter ? name_in_adapter(prepared.spec, name) : name);
    if (found == entries.end() || found->second.shape != tensor.shape) {
      throw UserError(fmt::format("{}: it does not hold {} in the job's shape.", checkpoint.string(), tensor.name));
    }
    index[tensor.name] = half == on_stacks.end() ? found->second.tensor : half->in_memory(found->second.tensor);
  }
  return index;
}

WeightIndex index_foreign_weights(const PreparedJob& prepared, const Path& checkpoint) {
  std::error_code absent;
  const bool holds_adapter = std::filesystem::exists(checkpoint / kAdapterConfigFile, absent);
  const bool holds_model = !weight_files_in(checkpoint).empty();
  if (!holds_adapter && !holds_model) {
    throw UserError(
        fmt::format("{}: it holds neither a model nor an adapter. If DeepSpeed saved it, gather the "
                    "weights with its zero_to_fp32.py.",
                    checkpoint.string()));
  }
  const bool wants_adapter = !prepared.tuning.adapters.empty();
  if (wants_adapter ? !holds_adapter : !holds_model) {
    throw UserError(fmt::format("{}: it holds {}, but the job trains {}. Change the tuning method.",
                                checkpoint.string(), holds_model ? "a whole model" : "an adapter",
                                holds_model ? "an adapter" : "the model"));
  }
  if (wants_adapter) {
    return index_foreign_adapter(prepared, checkpoint, prepared.weights,
                                 "Give it as the adapter to start from instead, so that its settings apply.");
  }

  ModelSpec spec = prepared.spec;
  spec.stored_vocabulary = spec.vocabulary;
  return index_weights(checkpoint, spec);
}

// A pair of matrices that the index lacks starts with B at zero.
WeightIndex with_reference_adapter(const PreparedJob& prepared, WeightIndex base) {
  const std::vector<Path>& adapters = prepared.job.preference.reference_adapters;
  if (adapters.empty()) return base;
  return index_foreign_adapter(prepared, adapters.front(), base,
                               "Merge it with `shardfit export`, and give the result as ref_model.");
}

}  // namespace shardfit
