#include "run/saved_tokens.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "companion/companion.h"
#include "dataset/checksum.h"
#include "dataset/stored_images.h"
#include "rows/json_value.h"

namespace shardfit {
namespace {

constexpr const char* kTokensMark = "shardfit_tokens.json";  // What the rows were made with, and their checksum.

bool has_entries(const Path& folder) {
  std::error_code absent;
  return is_there(folder) && !std::filesystem::is_empty(folder, absent);
}

std::string checksum_of_rows(const Dataset& dataset) {
  Checksum checksum;
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    checksum.add(std::as_bytes(std::span(rows->sizes())));
    for (int64_t row = 0; row < rows->count(); ++row) {
      checksum.add(std::as_bytes(rows->ids(row)));
      checksum.add(std::as_bytes(rows->labels(row)));
      for (const std::uint64_t digest : rows->image_digests(row)) checksum.add(std::as_bytes(std::span(&digest, 1)));
    }
  }
  return checksum.hex();
}

std::string checksum_of_vocabulary(const Tokenizer& tokenizer) {
  Checksum checksum;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    const std::string token = tokenizer.token_of(id).value_or("") + '\0';
    checksum.add(std::as_bytes(std::span(token)));
  }
  return checksum.hex();
}

// Null if another program wrote the folder.
Json read_mark(const Path& folder) {
  return is_file(folder / kTokensMark) ? read_json_object(folder / kTokensMark) : Json();
}

// A sorted hash for each distinct row. Other programs order, split and pack the same rows otherwise.
std::vector<std::size_t> row_hashes(const Dataset& dataset) {
  std::vector<std::size_t> hashes;
  hashes.reserve(dataset.train.count() + dataset.evaluation.count());
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    for (int64_t row = 0; row < rows->count(); ++row) {
      Checksum checksum;
      checksum.add(std::as_bytes(rows->ids(row)));
      checksum.add(std::as_bytes(rows->labels(row).subspan(1)));  // The first is never scored.
      hashes.push_back(Digest::Hash{}(checksum.digest()));
    }
  }
  std::ranges::sort(hashes);
  hashes.erase(std::unique(hashes.begin(), hashes.end()), hashes.end());
  return hashes;
}

// The settings under which the folder's splits are the data.
DataSettings reading_folder(DataSettings data) {
  const Path folder = std::exchange(data.saved_tokens, {});
  if (!is_file(folder / "dataset_dict.json") && !is_file(folder / "state.json")) {
    throw UserError(fmt::format(
        "{}: `tokenized_path` names this, but it is not what save_to_disk writes. Give such a folder, or a new one.",
        folder.string()));
  }
  const Path whole = std::filesystem::absolute(folder);  // Such a name is in no registry.
  data.datasets = {whole};
  data.evaluation_datasets.clear();
  for (const auto& entry : std::filesystem::directory_iterator(whole)) {
    if (entry.path().filename().string().starts_with("validation")) data.evaluation_datasets.push_back(entry.path());
  }
  std::ranges::sort(data.evaluation_datasets);
  data.mixing = Mixing::kConcatenate;
  data.interleave_probabilities.clear();
  data.max_samples.reset();
  return data;
}

void write_split(Companion& python, const TokenRows& rows, const Path& folder) {
  constexpr int64_t kBatchTokens = 1 << 18;
  const bool has_images = rows.largest_image() > 0;
  for (int64_t row = 0; row < rows.count();) {
    Json batch = {{"folder", folder.string()}};
    for (int64_t tokens = 0; row < rows.count() && tokens < (has_images ? 1 : kBatchTokens);
         tokens += rows.sizes()[row++].tokens) {
      batch["ids"].push_back(std::vector(rows.ids(row).begin(), rows.ids(row).end()));
      batch["labels"].push_back(std::vector(rows.labels(row).begin(), rows.labels(row).end()));
      if (!has_images) continue;
      Json& sources = batch["images"].emplace_back(Json::array());
      for (const StoredImage& image : rows.stored_images(row)) sources.push_back(image.source());
    }
    python.call("add", batch);
  }
}

// The folder gets its name once it is whole. Another node may be writing the same one.
void write_tokens(const Dataset& dataset, const DataSettings& data, const Tokenizer& tokenizer) {
  const Path folder = (std::filesystem::absolute(data.saved_tokens) / "").parent_path();
  const std::string checksum = checksum_of_rows(dataset);
  std::error_code error;
  std::filesystem::create_directories(folder.parent_path(), error);
  std::string draft = folder.string() + ".partial-XXXXXX";
  if (mkdtemp(draft.data()) == nullptr) {
    throw UserError(fmt::format("{}: cannot make this folder: {}. Give another tokenized_path.", folder.string(),
                                system_error_text()));
  }
  try {
    Companion python("tokens");
    const Path whole = Path(draft) / "rows";
    write_split(python, dataset.train, whole / "train");
    write_split(python, dataset.evaluation, whole / "validation");
    python.call("finish", {{"folder", whole.string()}, {"fingerprint", checksum}});
    const Json mark = {
        {"rows", checksum}, {"vocabulary", checksum_of_vocabulary(tokenizer)}, {"template", data.template_name}};
    write_file(whole / kTokensMark, mark.dump(2) + "\n");
    std::filesystem::rename(whole, folder, error);
    if (error && !is_file(folder / kTokensMark)) {
      throw RunError(fmt::format("{}: cannot write the tokens: {}.", folder.string(), error.message()));
    }
  } catch (const std::exception&) {
    std::filesystem::remove_all(draft, error);
    throw;
  }
  std::filesystem::remove_all(draft, error);
}

}  // namespace

Path adopt_saved_tokens(Job& job) {
  Path folder = job.data.saved_tokens;
  const bool has_own_rows = !job.data.datasets.empty() || (!job.trains && !job.data.evaluation_datasets.empty());
  if (folder.empty() || !has_entries(folder) || has_own_rows) return {};
  DataSettings data = reading_folder(job.data);
  if (!job.data.evaluation_datasets.empty()) data.evaluation_datasets = job.data.evaluation_datasets;
  if (data.evaluation_datasets.empty() && job.output.evaluate_at_end && data.val_size == 0) {
    throw UserError(fmt::format("{}: it has no split \"validation\" to evaluate on. Add `val_size`.", folder.string()));
  }
  if (!data.evaluation_datasets.empty() || !(job.output.evaluate_at_end || job.predicts)) data.val_size = 0;
  job.data = std::move(data);
  job.notes.push_back(fmt::format("the rows are the tokens in {}.", folder.string()));
  return folder;
}

void check_adopted_tokens(const Path& folder, const DataSettings& data, const Tokenizer& tokenizer) {
  const Json mark = read_mark(folder);
  if (mark.is_null()) return;
  constexpr const char* kAnew = "give `dataset` and a new tokenized_path";
  if (member(mark, "vocabulary") != checksum_of_vocabulary(tokenizer)) {
    throw UserError(fmt::format(
        "{}: these tokens were made with another tokenizer, or other added tokens. Use the model that they were made "
        "for, or {}.",
        folder.string(), kAnew));
  }
  if (const Json& name = member(mark, "template"); name != data.template_name) {
    const bool is_own = name == "";
    throw UserError(
        fmt::format("{}: these tokens were made with {}, and the model would be saved with another. {}, or {}.",
                    folder.string(), is_own ? "the model's own template" : "the template " + name.dump(),
                    is_own ? "Remove `template`" : "Set `template` to that", kAnew));
  }
}

Dataset load_beside_saved_tokens(Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads,
                                 bool may_write) {
  const Path& folder = job.data.saved_tokens;
  const auto load = [&](const DataSettings& data) {
    return load_dataset(data, job.embedding, tokenizer, model, threads);
  };
  if (folder.empty() || !has_entries(folder)) {
    Dataset dataset = load(job.data);
    if (!folder.empty() && may_write) {
      write_tokens(dataset, job.data, tokenizer);
      job.notes.push_back(fmt::format("the tokens are saved in {}.", folder.string()));
    }
    return dataset;
  }

  DataSettings saved = reading_folder(job.data);
  saved.val_size = 0;
  saved.streamed_samples = 0;
  Dataset dataset;
  try {
    dataset = load(job.data);
  } catch (const std::runtime_error& error) {
    throw UserError(fmt::format("{} To train on the tokens in {} without comparing them with it, remove `dataset`.",
                                error.what(), folder.string()));
  }
  const Json mark = read_mark(folder);
  if (mark.is_null() ? row_hashes(load(saved)) == row_hashes(dataset)
                     : member(mark, "rows") == checksum_of_rows(dataset)) {
    return dataset;
  }
  throw UserError(fmt::format(
      "{}: these tokens are not those of the job's data, which has changed since, or has another template, tokenizer "
      "or cutoff. Remove the folder to have it made again, or remove `dataset` to train on it as it is.",
      folder.string()));
}

}  // namespace shardfit
