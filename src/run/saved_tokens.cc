#include "run/saved_tokens.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "companion/companion.h"
#include "config/job_fields.h"
#include "dataset/checksum.h"
#include "dataset/stored_images.h"
#include "rows/dataset_info.h"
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

// What tells that the folder is stale where the data is not at hand. Any seed, and streaming, may use the same rows.
Json settings_of_rows(const DataSettings& data) {
  Json settings = job_fields({.data = data}, kOnSelection | kOnEncoding);
  for (const char* key : {"data_seed", "streaming_samples"}) settings.erase(key);
  return settings;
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
      for (const std::uint64_t digest : rows->image_digests(row)) checksum.add(std::as_bytes(std::span(&digest, 1)));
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
        {"rows", checksum}, {"vocabulary", checksum_of_vocabulary(tokenizer)}, {"settings", settings_of_rows(data)}};
    write_file(whole / kTokensMark, mark.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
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

bool are_here(const std::vector<std::string>& names, const DataSettings& data) {
  return std::ranges::none_of(names, [&data](const std::string& name) { return is_elsewhere(name, data); });
}

// Whether the job's own data sets are read, although the folder has rows. Nothing is fetched just to compare them.
bool reads_own_rows(const Job& job) {
  const DataSettings& data = job.data;
  if (!are_here(data.evaluation_datasets, data)) return false;
  if (!job.trains && !data.evaluation_datasets.empty()) return true;
  const bool has_other_packs = data.packing && !is_file(data.saved_tokens / kTokensMark);
  return !data.datasets.empty() && are_here(data.datasets, data) && data.streamed_samples == 0 && !has_other_packs;
}

// Makes the folder's splits the job's data, and returns the settings that it had.
DataSettings take_folder(Job& job) {
  const std::string folder = job.data.saved_tokens.string();
  DataSettings data = reading_folder(job.data);
  const std::vector<std::string>& named = job.data.evaluation_datasets;
  if (!named.empty() && (data.evaluation_datasets.empty() || are_here(named, job.data))) {
    data.evaluation_datasets = named;
  }
  if (data.evaluation_datasets.empty() && job.output.evaluate_at_end && data.val_size == 0) {
    throw UserError(fmt::format("{}: it has no split \"validation\" to evaluate on. Add `val_size`.", folder));
  }
  if (!data.evaluation_datasets.empty() || !(job.output.evaluate_at_end || job.predicts)) data.val_size = 0;
  job.notes.push_back(fmt::format("the rows are the tokens in {}{}.", folder,
                                  job.data.datasets.empty() ? "" : ", in place of `dataset`"));
  return std::exchange(job.data, std::move(data));
}

}  // namespace

std::optional<DataSettings> adopt_saved_tokens(Job& job) {
  const Path& folder = job.data.saved_tokens;
  if (folder.empty() || !has_entries(folder) || reads_own_rows(job)) return std::nullopt;
  return take_folder(job);
}

void check_adopted_tokens(DataSettings asked, const DataSettings& data, const Tokenizer& tokenizer) {
  const std::string folder = asked.saved_tokens.string();
  const Json mark = read_mark(asked.saved_tokens);
  if (mark.is_null()) return;
  constexpr const char* kAnew = "give `dataset` and a new tokenized_path";
  if (member(mark, "vocabulary") != checksum_of_vocabulary(tokenizer)) {
    throw UserError(fmt::format(
        "{}: these tokens were made with another tokenizer, or other added tokens. Use the model that they were made "
        "for, or {}.",
        folder, kAnew));
  }
  asked.cutoff_len = data.cutoff_len;  // As the model has settled it.
  Facts now = facts_in(settings_of_rows(asked));
  if (data.evaluation_datasets == asked.evaluation_datasets && !data.evaluation_datasets.empty()) {
    now.erase("eval_dataset");
  }
  if (asked.datasets.empty()) {  // The result is saved with the template. The rest only says how to read `dataset`.
    std::erase_if(now, [](const auto& setting) { return setting.first != "template"; });
  }
  const std::vector<std::string> changes = changed_settings(facts_in(member(mark, "settings")), now);
  if (changes.empty()) return;
  throw UserError(fmt::format("{}: these tokens were made with other settings: {}. Restore those, or {}.", folder,
                              join(changes, "; "), kAnew));
}

Dataset load_beside_saved_tokens(Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads,
                                 bool may_write) {
  const Path folder = job.data.saved_tokens;
  const auto load = [&](const DataSettings& data) {
    return load_dataset(data, job.embedding, tokenizer, model, threads);
  };
  if (folder.empty() || !has_entries(folder)) {
    Dataset dataset = load(job.data);
    if (folder.empty() || !may_write) return dataset;
    if (job.data.streamed_samples > 0) {
      job.warnings.push_back(
          fmt::format("no tokens are saved in {}, since `streaming` reads only a part of the data.", folder.string()));
    } else {
      write_tokens(dataset, job.data, tokenizer);
      job.notes.push_back(fmt::format("the tokens are saved in {}.", folder.string()));
    }
    return dataset;
  }

  const auto load_folder = [&](std::string warning) {
    const DataSettings asked = take_folder(job);
    check_adopted_tokens(asked, job.data, tokenizer);
    job.warnings.push_back(std::move(warning));
    return load(job.data);
  };
  DataSettings saved = reading_folder(job.data);
  saved.val_size = 0;
  saved.max_dropped_rows = 1;
  Dataset dataset;
  try {
    dataset = load(job.data);
  } catch (const UserError& error) {
    return load_folder(fmt::format("{} could not be compared with `dataset`. {}", folder.string(), error.what()));
  }
  const Json mark = read_mark(folder);
  if (member(mark, "rows") == checksum_of_rows(dataset)) return dataset;
  const std::vector<std::size_t> own = row_hashes(dataset);
  const std::vector<std::size_t> stored = row_hashes(load(saved));
  if (own == stored) return dataset;

  // Another program draws and leaves out other rows than shardfit, so only having none in common proves it stale.
  const auto shared =
      std::ranges::count_if(stored, [&own](std::size_t hash) { return std::ranges::binary_search(own, hash); });
  if (mark.is_null() && shared > 0) {
    return load_folder(fmt::format(
        "{} has only {} in common with `dataset`: it has {}, and the data gives {}. If the data has "
        "changed, remove the folder.",
        folder.string(), counted(shared, "row"), with_commas(std::ssize(stored)), with_commas(std::ssize(own))));
  }
  throw UserError(fmt::format(
      "{}: these tokens are not those of the job's data, which has changed since, or has another template, tokenizer "
      "or cutoff. Remove the folder to have it made again, or remove `dataset` to train on it as it is.",
      folder.string()));
}

}  // namespace shardfit
