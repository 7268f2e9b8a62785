#include "output/model_writer.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "hub/safetensors.h"
#include "launch/output_folder.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kShardSize{5'000'000'000};  // The Trainer's. A larger tensor gets a shard of its own.

Json object_or_empty(const Path& path) { return fs::exists(path) ? read_json_object(path) : Json::object(); }

// The config keeps the form it came in, so that the same versions of transformers read it.
void write_configs(const PreparedJob& prepared, const Path& into) {
  const DType compute = prepared.job.compute;
  const char* dtype = compute == DType::kFloat32 ? "float32" : compute == DType::kBFloat16 ? "bfloat16" : "float16";
  Json config = read_json_object(prepared.model_folder / "config.json");
  if (config.contains("dtype")) config["dtype"] = dtype;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = dtype;
  write_json(into / "config.json", config);

  // Generation stops where the training rows did, and still wherever the base model stopped.
  const ChatFormat& chat = prepared.dataset.chat;
  Json generation = object_or_empty(prepared.model_folder / "generation_config.json");
  Json stops = chat.stop_ids;
  for (const Json& id : generation.value("eos_token_id", config.value("eos_token_id", Json()))) {
    if (std::find(stops.begin(), stops.end(), id) == stops.end()) stops.push_back(id);
  }
  generation["eos_token_id"] = stops;
  generation["pad_token_id"] = chat.pad_id;
  generation.erase("_from_model_config");  // It would let config.json overrule these.
  write_json(into / "generation_config.json", generation);
}

void write_tokenizer(const PreparedJob& prepared, const Path& into) {
  for (const char* name : {"tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"}) {
    if (fs::exists(prepared.model_folder / name)) fs::copy_file(prepared.model_folder / name, into / name);
  }
  const ChatFormat& chat = prepared.dataset.chat;
  const auto with_roles = [&](const char* name) {
    Json settings = object_or_empty(prepared.model_folder / name);
    if (!chat.special_tokens.eos.empty()) settings["eos_token"] = chat.special_tokens.eos;
    if (!chat.special_tokens.pad.empty()) settings["pad_token"] = chat.special_tokens.pad;
    return settings;
  };
  write_json(into / "special_tokens_map.json", with_roles("special_tokens_map.json"));
  // Older readers look for the template in the first of these files, newer ones in the second.
  Json settings = with_roles("tokenizer_config.json");
  settings["chat_template"] = chat.jinja;
  write_json(into / "tokenizer_config.json", settings);
  write_file(into / "chat_template.jinja", chat.jinja);
}

std::vector<std::vector<TensorSpec>> cut_into_shards(const ModelSpec& spec, DType dtype) {
  std::vector<std::vector<TensorSpec>> shards;
  Bytes filled;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const Bytes size = size_of(dtype) * tensor.elements();
    if (shards.empty() || filled + size > kShardSize) {
      shards.emplace_back();
      filled = {};
    }
    shards.back().push_back(tensor);
    filled += size;
  }
  return shards;
}

[[noreturn]] void cannot_save(const Path& folder, const fs::filesystem_error& error) {
  throw RunError(fmt::format("{}: cannot save the model: {}. Check the folder's free space and permissions.",
                             folder.string(), error.code().message()));
}

}  // namespace

ModelWriter::ModelWriter(const PreparedJob& prepared, Path folder)
    : folder_(std::move(folder)), partial_(folder_ / ".partial-model"), dtype_(prepared.job.compute) {
  try {
    fs::remove_all(partial_);
    fs::create_directories(partial_);
    write_configs(prepared, partial_);
    write_tokenizer(prepared, partial_);
    start_weight_files(prepared.spec);
  } catch (const fs::filesystem_error& error) {
    discard();
    cannot_save(folder_, error);
  }
}

void ModelWriter::start_weight_files(const ModelSpec& spec) {
  const auto shards = cut_into_shards(spec, dtype_);
  Json file_of = Json::object();
  for (const std::vector<TensorSpec>& tensors : shards) {
    const std::string name = shards.size() == 1
                                 ? kWeightsFile
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", files_.size() + 1, shards.size());
    const std::string header = safetensors_header(tensors, dtype_);
    Bytes offset{std::ssize(header)};
    files_.push_back(File::create(partial_ / name));
    files_.back().write_at({0}, header.data(), offset);
    for (const TensorSpec& tensor : tensors) {
      places_[tensor.name] = {files_.size() - 1, offset};
      file_of[tensor.name] = name;
      offset += size_of(dtype_) * tensor.elements();
    }
  }
  if (shards.size() > 1) {
    const Bytes total = size_of(dtype_) * spec.parameters();
    write_json(partial_ / kShardIndexFile, {{"metadata", {{"total_size", total.count}}}, {"weight_map", file_of}});
  }
}

void ModelWriter::write(const std::string& tensor, int64_t first_element, const void* values, int64_t elements) const {
  const Place& place = places_.at(tensor);
  files_[place.file].write_at(place.offset + size_of(dtype_) * first_element, values, size_of(dtype_) * elements);
}

void ModelWriter::commit() {
  for (const File& file : files_) file.sync();
  try {
    // Old weights under other names would hide the new ones, or be mixed with them.
    for (const Path& old : weight_files_in(folder_)) {
      if (!fs::exists(partial_ / old.filename())) fs::remove(old);
    }
    const std::vector<fs::directory_entry> made(fs::directory_iterator(partial_), {});
    for (const fs::directory_entry& file : made) fs::rename(file.path(), folder_ / file.path().filename());
    fs::remove(partial_);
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
