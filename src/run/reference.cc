#include "run/reference.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/resume.h"
#include "checkpoint/saved_weights.h"
#include "run/inputs.h"
#include "run/locate.h"
#include "tuning/merged_adapters.h"

namespace shardfit {
namespace {

// Only the weights tell whether the head is really tied.
ModelSpec spec_as_stored(const Path& folder) {
  ModelSpec spec = read_model_spec(folder / "config.json");
  fit_to_weights(folder, spec);
  return spec;
}

// Its weights take the place of the job's, in the job's layers.
void check_same_architecture(const Path& reference, const Path& model) {
  const ModelSpec theirs = spec_as_stored(reference);
  const ModelSpec ours = spec_as_stored(model);
  if (theirs.model_type == ours.model_type && theirs.norm_epsilon == ours.norm_epsilon &&
      theirs.rotary.frequencies == ours.rotary.frequencies && theirs.rotary.multiplier == ours.rotary.multiplier &&
      std::ranges::equal(theirs.all_tensors(), ours.all_tensors(), {}, &TensorSpec::shape, &TensorSpec::shape)) {
    return;
  }
  throw UserError(
      fmt::format("ref_model: {} must be of the same architecture, size and rotary scaling as the job's model, with "
                  "the same tie_word_embeddings in effect. Remove the key to take that model itself.",
                  reference.string()));
}

}  // namespace

std::optional<WeightIndex> index_reference(const PreparedJob& prepared, const TunedModel& tuned, bool show_progress) {
  const Job& job = prepared.job;
  const PreferenceSettings& settings = job.preference;
  const bool is_own = settings.reference_model.empty() || settings.reference_model == job.model.name_or_path;
  // Switching the job's adapter off leaves those below it merged. Another reference is named in full.
  const bool keeps_merged = settings.reference_model.empty() && settings.reference_adapters.empty();
  const bool has_same_base = is_own && (keeps_merged || tuned.merged.empty() || !job.tuning.adapters.empty());
  if (!settings.has_reference || (has_same_base && settings.reference_adapters == job.tuning.adapters)) {
    return std::nullopt;
  }
  Path folder = prepared.model_folder;
  if (!is_own) {
    ModelSettings other = job.model;
    other.name_or_path = settings.reference_model;
    other.revision = ModelSettings().revision;
    folder = locate(other, ModelFiles::kWeights, show_progress);
    check_same_architecture(folder, prepared.model_folder);
  }
  WeightIndex base = index_base_weights(folder, tuned.spec, tuned.untied);
  if (keeps_merged) base = with_adapters(std::move(base), tuned.spec, tuned.merged);
  return with_reference_adapter(prepared, std::move(base));
}

void keep_mismatches(Job& job) {
  if (job.data.traits().rows != RowForm::kRated || !job.data.rules.mismatches_within_steps) return;
  const std::optional<EarlierRun> earlier = find_earlier_run(job);
  if (!earlier || !keeps_data_position(job.resume)) return;
  const BatchSettings& batch = earlier->manifest.batch;
  job.data.mismatch_block = std::max<int64_t>(batch.rows_per_rank * batch.accumulation * batch.ranks, 2);
}

}  // namespace shardfit
