#include "dataset/dataset.h"

#include <fmt/core.h>
#include <malloc.h>

#include <limits>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "dataset/cache_key.h"
#include "dataset/image_loader.h"
#include "dataset/preparation.h"
#include "dataset/stored_images.h"
#include "dataset/token_cache.h"

namespace shardfit {
namespace {

constexpr int64_t kMostHardNegatives = 65'536;

// LLaMA-Factory lowers the cutoff by one for packing, to leave room for a pad.
int64_t find_cutoff(const DataSettings& settings, const ModelFacts& model, std::vector<std::string>& notes) {
  const char* key = settings.rules.cutoff_key;
  int64_t cutoff = settings.cutoff_len > 0 ? settings.cutoff_len : model.max_positions;
  if (settings.packing && settings.packing_written) --cutoff;
  if (cutoff < 1)
    throw UserError(fmt::format("The job leaves no room for a token in a row. Set `{}`, as to 2048.", key));
  if (model.position_limit > 0 && cutoff > model.position_limit) {
    notes.push_back(fmt::format("`{}` is lowered from {} to {}: the model has no more positions.", key, cutoff,
                                model.position_limit));
    cutoff = model.position_limit;
  }
  return std::min<int64_t>(cutoff, std::numeric_limits<int32_t>::max());
}

void refuse_image_columns(const std::vector<DataSource>& sources, const ModelFacts& model) {
  for (const DataSource& source : sources) {
    if (source.image_column.empty()) continue;
    throw UserError(fmt::format(R"({}: "columns" has "images", but {} Remove the column, or use other data.)",
                                source.label,
                                model.images              ? "only conversations and preferences are trained with them."
                                : model.no_images.empty() ? "the model reads none."
                                                          : "the model is trained on text alone. " + model.no_images));
  }
}

DataJob describe(const DataSettings& settings, const EmbeddingSettings& embedding, const ModelFacts& model,
                 Remarks& remarks) {
  if (settings.datasets.empty()) {
    throw UserError(fmt::format("The job names no data. Set `dataset` to the path of a file, or to names from {}.",
                                (settings.dir / "dataset_info.json").string()));
  }
  if (const int64_t count = embedding.hard_negatives.value_or(0); count < 0 || count > kMostHardNegatives) {
    throw UserError(
        fmt::format("INFONCE_HARD_NEGATIVES is {}. It must be from 0 to {}.", count, with_commas(kMostHardNegatives)));
  }
  const RowUse use = row_use(settings);
  const bool reads_images = model.images && (settings.traits().has_answers || use == RowUse::kConversation);
  DataJob job{.converter = {use, settings, embedding, reads_images},
              .train = find_sources(settings.datasets, settings, remarks.warnings),
              .evaluation = find_sources(settings.evaluation_datasets, settings, remarks.warnings)};
  if (!reads_images) {
    refuse_image_columns(job.train, model);
    refuse_image_columns(job.evaluation, model);
  }
  return job;
}

void prepend(std::vector<std::string>& list, const std::vector<std::string>& items) {
  list.insert(list.begin(), items.begin(), items.end());
}

Dataset tokenise(const DataJob& job, const Tokenizer& tokenizer, const ModelFacts& model, Remarks remarks) {
  const DataSettings& settings = job.converter.settings;
  const int64_t cutoff = find_cutoff(settings, model, remarks.notes);
  const RowEncoder encoder(settings, tokenizer, model, cutoff);
  const Encoding encoding{encoder, tokenizer, model.vocabulary, cutoff};

  const std::string stamps = file_stamps(job);
  const Digest key = job.first_rows ? Digest{} : cache_key(job, encoding);
  const auto write = [&](Spool& file, const Path& scratch_folder) {
    write_token_file(job, encoding, key, file, scratch_folder);
    return file_stamps(job) == stamps;
  };
  Dataset dataset =
      job.first_rows ? map_temporary_tokens(write) : map_cached_tokens(key, settings.overwrite_cache, write);
  if (!job.first_rows && has_stale_images(dataset)) {
    dataset = {};
    dataset = map_cached_tokens(key, /*rewrite=*/true, write);
  }
  plan_decoding(dataset);
  if (!job.first_rows) check_losses(dataset.tally, settings, dataset.warnings);
  dataset.chat = encoder.format();
  prepend(dataset.notes, remarks.notes);
  prepend(dataset.notes, encoder.notes());
  prepend(dataset.warnings, remarks.warnings);
  prepend(dataset.warnings, encoder.warnings());
  malloc_trim(0);  // The plan counts what the rows hold, not what reading them left in the allocator.
  return dataset;
}

}  // namespace

Dataset load_dataset(const DataSettings& settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                     const ModelFacts& model, int threads) {
  Remarks remarks;
  DataJob job = describe(settings, embedding, model, remarks);
  job.threads = threads;
  return tokenise(job, tokenizer, model, std::move(remarks));
}

Dataset load_evaluation(DataSettings settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                        const ModelFacts& model, int threads) {
  settings.only_evaluated = !settings.evaluation_datasets.empty() || settings.val_size == 0;
  if (settings.only_evaluated) {  // They take the training rows' place, all of them and in order.
    if (!settings.evaluation_datasets.empty()) settings.datasets = std::exchange(settings.evaluation_datasets, {});
    settings.mixing = Mixing::kConcatenate;
    settings.interleave_probabilities.clear();
    settings.val_size = 0;
    settings.streamed_samples = 0;
    settings.shuffle_on_load = false;
  }
  if (settings.only_evaluated && row_use(settings) != RowUse::kTextStream && settings.packing) {
    settings.cutoff_len -= settings.packing_written ? 1 : 0;
    settings.packing = false;
  }
  Dataset dataset = load_dataset(settings, embedding, tokenizer, model, threads);
  if (settings.only_evaluated) {
    dataset.evaluation = dataset.train;
    dataset.evaluation_examples = dataset.train_examples;
  }
  dataset.train = {};
  dataset.train_examples = {};
  return dataset;
}

Dataset preview_dataset(const DataSettings& settings, const EmbeddingSettings& embedding, const Tokenizer& tokenizer,
                        const ModelFacts& model, int64_t count) {
  Remarks remarks;
  DataJob job = describe(settings, embedding, model, remarks);
  job.first_rows = count;
  return tokenise(job, tokenizer, model, std::move(remarks));
}

Dataset load_texts(const Path& file, const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                   int threads) {
  DataSettings whole = settings;
  whole.task = Task::kEmbedding;
  whole.max_samples.reset();
  whole.packing = false;
  if (whole.overlong != Overlong::kKeepEnd) whole.overlong = Overlong::kKeepStart;
  const EmbeddingSettings unused;
  const DataSource source{
      .label = file.string(), .data = {.files = {file}}, .formatting = Formatting::kDetected, .rules = whole.rules};
  const DataJob job{.converter = {RowUse::kLoneText, whole, unused},
                    .train = {source},
                    .threads = threads,
                    .first_rows = std::numeric_limits<int64_t>::max()};
  return tokenise(job, tokenizer, model, {});
}

RowCounts count_rows(const DataSettings& settings, const ModelFacts& model) {
  Remarks ignored;
  const EmbeddingSettings defaults;
  return count_without_tokens(describe(settings, defaults, model, ignored));
}

}  // namespace shardfit
