#include "checkpoint/result_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/output_folder.h"
#include "tuning/lora_config.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;
using Part = OwnFiles::Part;

// What loaders read beside the weights. This only says what goes aside with another program's result.
constexpr const char* kReadByLoaders[] = {"generation_config.json",
                                          "tokenizer_config.json",
                                          "special_tokens_map.json",
                                          "chat_template.jinja",
                                          "chat_template.json",
                                          "additional_chat_templates",
                                          "added_tokens.json",
                                          "tokenizer.json",
                                          "tokenizer.model",
                                          "vocab.json",
                                          "merges.txt",
                                          "qwen.tiktoken",
                                          "ice_text.model",
                                          "modules.json",
                                          "sentence_bert_config.json",
                                          "config_sentence_transformers.json",
                                          "1_Pooling",
                                          "plain_tokenizer",
                                          "value_head.safetensors",
                                          "shardfit_embedding.json"};

FileNames foreign_result(const OwnFiles& own) {
  const Path& folder = own.folder();
  FileNames names;
  for (const Path& file : weight_files_in(folder)) names.push_back(file.filename());
  if (!own.in_the_way_of(names).empty()) names.emplace_back("config.json");
  names.insert(names.end(), {kAdapterConfigFile, kAdapterWeightsFile, "adapter_model.bin"});
  if (own.in_the_way_of(names).empty()) return {};  // Then a file with a common name is no result's.
  names.insert(names.end(), std::begin(kReadByLoaders), std::end(kReadByLoaders));
  return own.in_the_way_of(names);
}

void remove_all_but(const FileNames& kept, OwnFiles& own) {
  FileNames earlier = own.names(Part::kModel);
  std::erase_if(earlier, [&kept](const std::string& name) { return std::ranges::count(kept, name) > 0; });
  own.remove(earlier);
}

// Any of these steps may have been done before, by a process that was then killed.
void move_into_place(const Path& folder) {
  const Path whole = folder / kWholeResult;
  FileNames names = OwnFiles(whole).names();
  if (!names.empty()) {
    OwnFiles own(folder);
    set_foreign_files_aside(folder, displaced_by_result(own, names));
    own.claim(names, Part::kModel);
    own.remove(own.names(Part::kCard));
    // The index goes first and comes last, so that a kill cannot leave old and new shards that load as one model.
    if (is_there(whole / kShardIndexFile)) fs::remove(folder / kShardIndexFile);
    std::ranges::stable_partition(names, [](const std::string& name) { return !name.ends_with(".safetensors"); });
    std::ranges::stable_partition(names, [](const std::string& name) { return name != kShardIndexFile; });
    for (const std::string& name : names) {
      if (!is_there(whole / name)) continue;
      fs::create_directories((folder / name).parent_path());
      fs::rename(whole / name, folder / name);
    }
    sync_path(folder);
    remove_all_but(names, own);
    own.record(names, Part::kModel);
  }
  fs::remove_all(whole);
  sync_path(folder);
}

[[noreturn]] void cannot_install(const Path& folder, const fs::filesystem_error& error) {
  throw RunError(fmt::format("{}: cannot save the model: {}. Check the folder's free space and permissions.",
                             folder.string(), error.code().message()));
}

}  // namespace

FileNames displaced_by_result(const OwnFiles& own, const FileNames& names) {
  std::set<std::string> all;
  // The last are files of the earlier result that have been edited since.
  for (const FileNames& some :
       {own.in_the_way_of(names), foreign_result(own), own.in_the_way_of(own.names(Part::kModel))}) {
    all.insert(some.begin(), some.end());
  }
  return {all.begin(), all.end()};
}

void warn_if_superseded(const Path& folder) {
  if (is_there(folder / kWholeResult)) {
    throw UserError(
        fmt::format("{}: a save was cut short, so some files here may be an earlier run's. Run that job again, "
                    "or move the files of {} into the folder and remove it.",
                    folder.string(), (folder / kWholeResult).string()));
  }
  const OwnFiles own(folder);
  const FileNames names = own.names(Part::kModel);
  if (names.empty() || !own.is_older(names.front(), kRunInfoFile)) return;
  log_warning(
      fmt::format("{}: this is an earlier run's result. The run that began there last has not finished, so what it has "
                  "learned is only in its checkpoints.",
                  folder.string()));
}

void install_result(const Path& folder) {
  const Path partial = folder / kPartialResult;
  try {
    OwnFiles(partial).record(files_below(partial), Part::kModel);
    sync_tree(partial);
    fs::rename(partial, folder / kWholeResult);
    sync_path(folder);
  } catch (const fs::filesystem_error& error) {
    cannot_install(folder, error);
  }
  try {
    recover_result(folder);
  } catch (const RunError& error) {
    throw RunError(fmt::format("{} The files that are not in place yet are in {}.", error.what(),
                               (folder / kWholeResult).string()));
  }
}

void recover_result(const Path& folder) {
  try {
    fs::remove_all(folder / kPartialResult);
    if (is_there(folder / kWholeResult)) move_into_place(folder);
  } catch (const fs::filesystem_error& error) {
    cannot_install(folder, error);
  }
}

void remove_result(const Path& folder) {
  OwnFiles own(folder);
  set_foreign_files_aside(folder, displaced_by_result(own, {}));
  own.remove(own.names(Part::kCard));
  own.remove(own.names(Part::kModel));
}

}  // namespace shardfit
