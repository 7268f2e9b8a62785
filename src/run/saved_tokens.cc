#include "run/saved_tokens.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "companion/companion.h"
#include "dataset/checksum.h"
#include "dataset/stored_images.h"
#include "rows/dataset_info.h"

namespace shardfit {
namespace {

constexpr const char* kTokensMark = "shardfit_tokens.txt";  // Holds the checksum of the rows.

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
void write_tokens(const Dataset& dataset, const Path& folder) {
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
    write_file(whole / kTokensMark, checksum);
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

void adopt_saved_tokens(Job& job) {
  DataSettings& data = job.data;
  const Path folder = data.saved_tokens;
  if (folder.empty() || !has_entries(folder)) return;
  const auto is_absent = [&](const std::string& name) { return is_elsewhere(name, data); };
  if (is_file(folder / kTokensMark) && !data.datasets.empty() && std::ranges::none_of(data.datasets, is_absent)) return;
  if (!is_file(folder / "dataset_dict.json") && !is_file(folder / "state.json")) {
    throw UserError(fmt::format(
        "{}: `tokenized_path` names this, but it is not what save_to_disk writes. Give such a folder, or a new one.",
        folder.string()));
  }
  job.notes.push_back(
      fmt::format("the rows are the tokens in {}, whatever `dataset` and the template say.", folder.string()));
  const Path whole = std::filesystem::absolute(folder);  // Such a name is in no registry.
  data.datasets = {whole};
  data.evaluation_datasets.clear();
  for (const auto& entry : std::filesystem::directory_iterator(whole)) {
    if (entry.path().filename().string().starts_with("validation")) data.evaluation_datasets.push_back(entry.path());
  }
  std::ranges::sort(data.evaluation_datasets);
  if (data.evaluation_datasets.empty() && job.output.evaluate_at_end && data.val_size == 0) {
    throw UserError(fmt::format("{}: it has no split \"validation\" to evaluate on. Add `val_size`.", folder.string()));
  }
  if (!data.evaluation_datasets.empty() || !(job.output.evaluate_at_end || job.predicts)) data.val_size = 0;
  data.mixing = Mixing::kConcatenate;
  data.interleave_probabilities.clear();
  data.max_samples.reset();
  data.saved_tokens.clear();
}

void keep_saved_tokens(Job& job, const Dataset& dataset, bool may_write) {
  if (job.data.saved_tokens.empty()) return;
  const Path folder = (std::filesystem::absolute(job.data.saved_tokens) / "").parent_path();
  if (is_file(folder / kTokensMark)) {
    if (read_file(folder / kTokensMark) == checksum_of_rows(dataset)) return;
    throw UserError(fmt::format(
        "{}: these tokens are not those of the job's data, which has changed since, or has another template "
        "or cutoff. Remove the folder to have it made again, or remove `dataset` to train on it as it is.",
        job.data.saved_tokens.string()));
  }
  if (!may_write) return;
  write_tokens(dataset, folder);
  job.notes.push_back(fmt::format("the tokens are saved in {}.", job.data.saved_tokens.string()));
}

}  // namespace shardfit
