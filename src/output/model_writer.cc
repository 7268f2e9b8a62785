#include "output/model_writer.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "hub/elements.h"
#include "hub/safetensors.h"
#include "output/embedding_files.h"
#include "output/output_folder.h"
#include "tuning/lora_config.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kCopyElements = 1 << 16;  // Small, because no plan counts it.

// What one result has beside its weights, and the next may lack.
constexpr const char* kOptionalSideFiles[] = {"generation_config.json",
                                              "chat_template.jinja",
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
                                              "plain_tokenizer"};

void copy_side_file(const SideFile& file, const Path& folder) {
  fs::create_directories((folder / file.name).parent_path());
  const File copy = File::create(folder / file.name);
  const Bytes size = file.content->size();
  std::vector<char> buffer(kCopyElements);
  for (Bytes done; done < size;) {
    const Bytes piece = std::min(size - done, Bytes{kCopyElements});
    file.content->read_at(done, buffer.data(), piece);
    copy.write_at(done, buffer.data(), piece);
    done += piece;
  }
}

[[noreturn]] void cannot_save(const Path& folder, const fs::filesystem_error& error) {
  throw RunError(fmt::format("{}: cannot save the model: {}. Check the folder's free space and permissions.",
                             folder.string(), error.code().message()));
}

}  // namespace

ModelWriter::ModelWriter(const PreparedJob& prepared, Path folder, Bytes shard_size)
    : folder_(std::move(folder)),
      partial_(folder_ / ".partial-model"),
      dtype_(prepared.job.compute),
      wants_frozen_(prepared.tuning.adapters.empty()) {
  try {
    fs::remove_all(partial_);
    fs::create_directories(partial_);
    for (const SideFile& file : prepared.side_files) copy_side_file(file, partial_);
    if (wants_frozen_) {
      start_model(prepared.spec, shard_size);
    } else {
      start_adapter(prepared);
    }
  } catch (const fs::filesystem_error& error) {
    discard();
    cannot_save(folder_, error);
  } catch (const std::exception&) {
    discard();
    throw;
  }
}

void ModelWriter::start_adapter(const PreparedJob& prepared) {
  const ModelSpec& spec = prepared.spec;
  std::vector<SavedTensor> saved;
  const auto add = [&](const TensorSpec& tensor) {
    saved.push_back({tensor.name, {name_in_adapter(spec, tensor.name), tensor.shape}});
  };
  const std::vector<TensorSpec> tensors = spec.all_tensors();
  for (const TensorSpec& tensor : tensors) {
    if (!prepared.tuning.frozen.contains(tensor.name) || prepared.saved_frozen.contains(tensor.name)) add(tensor);
    const auto adapter = prepared.tuning.adapters.find(tensor.name);
    if (adapter == prepared.tuning.adapters.end()) continue;
    for (const TensorSpec& half : adapter_pair(spec, tensor, adapter->second.rank)) add(half);
  }
  start_file(kAdapterWeightsFile, saved);
  for (const TensorSpec& tensor : tensors) {
    if (prepared.saved_frozen.contains(tensor.name)) copy_frozen(prepared, tensor);
  }
}

void ModelWriter::copy_frozen(const PreparedJob& prepared, const TensorSpec& tensor) const {
  std::vector<float> values;
  for (int64_t first = 0; first < tensor.elements(); first += kCopyElements) {
    values.resize(std::min(kCopyElements, tensor.elements() - first));
    read_elements(prepared.weights.at(tensor.name), first, values);
    write(tensor.name, first, narrowed(values, dtype_).data(), std::ssize(values));
  }
}

void ModelWriter::start_model(const ModelSpec& spec, Bytes shard_size) {
  std::vector<std::vector<SavedTensor>> shards;
  Bytes filled;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const Bytes size = size_of(dtype_) * tensor.elements();
    if (shards.empty() || filled + size > shard_size) {
      shards.emplace_back();
      filled = {};
    }
    shards.back().push_back({tensor.name, tensor});
    filled += size;
  }
  if (shards.size() == 1) {
    start_file(kWeightsFile, shards.front());
    return;
  }

  Json file_of = Json::object();
  for (const std::vector<SavedTensor>& tensors : shards) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, shards.size());
    start_file(name, tensors);
    for (const SavedTensor& tensor : tensors) file_of[tensor.name] = name;
  }
  const Bytes total = size_of(dtype_) * spec.parameters();
  write_json(partial_ / kShardIndexFile, {{"metadata", {{"total_size", total.count}}}, {"weight_map", file_of}});
}

void ModelWriter::start_file(const std::string& name, const std::vector<SavedTensor>& tensors) {
  std::vector<TensorSpec> listed;
  listed.reserve(tensors.size());
  for (const SavedTensor& tensor : tensors) listed.push_back(tensor.in_file);
  const std::string header = safetensors_header(listed, dtype_);
  Bytes offset{std::ssize(header)};
  files_.push_back(File::create(partial_ / name));
  files_.back().write_at({0}, header.data(), offset);
  for (const SavedTensor& tensor : tensors) {
    places_[tensor.name] = {files_.size() - 1, offset};
    offset += size_of(dtype_) * tensor.in_file.elements();
  }
}

void ModelWriter::write(const std::string& tensor, int64_t first_element, const void* values, int64_t elements) const {
  const Place& place = places_.at(tensor);
  files_[place.file].write_at(place.offset + size_of(dtype_) * first_element, values, size_of(dtype_) * elements);
}

// What an earlier result left under other names would hide the new one, or be mixed with it.
void ModelWriter::remove_replaced_files() const {
  // A file with a common name is an earlier result's only if its weights are there too.
  std::vector<Path> old = weight_files_in(folder_);
  if (!old.empty()) old.push_back(folder_ / "config.json");
  if (!old.empty() || fs::exists(folder_ / kAdapterConfigFile)) {
    for (const char* name : kOptionalSideFiles) old.push_back(folder_ / name);
  }
  for (const char* name : {kAdapterConfigFile, kAdapterWeightsFile, "adapter_model.bin", kEmbeddingRecordFile}) {
    old.push_back(folder_ / name);
  }
  for (const Path& file : old) {
    if (!fs::exists(partial_ / file.filename())) fs::remove_all(file);
  }
}

void ModelWriter::commit() {
  for (const File& file : files_) file.sync();  // A failed write is reported to the descriptor that made it.
  try {
    sync_tree(partial_);
    remove_replaced_files();
    // The index goes first and comes last, so that a kill cannot leave old and new shards that load as one model.
    fs::remove(folder_ / kShardIndexFile);
    std::vector<fs::directory_entry> made(fs::recursive_directory_iterator(partial_), {});
    std::ranges::stable_partition(made, [](const auto& entry) { return entry.path().filename() != kShardIndexFile; });
    for (const fs::directory_entry& entry : made) {
      const Path target = folder_ / entry.path().lexically_relative(partial_);
      if (entry.is_directory()) {
        fs::create_directories(target);
      } else {
        fs::rename(entry.path(), target);
      }
    }
    fs::remove_all(partial_);
    sync_path(folder_);
  } catch (const fs::filesystem_error& error) {
    partial_.clear();  // What has not been moved yet is the only copy: discard() must leave it.
    cannot_save(folder_, error);
  }
}

void ModelWriter::discard() noexcept {
  std::error_code ignored;
  if (!partial_.empty()) fs::remove_all(partial_, ignored);
}

}  // namespace shardfit
