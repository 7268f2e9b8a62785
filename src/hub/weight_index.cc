#include "hub/weight_index.h"

#include <fmt/core.h>

#include <set>

#include "base/error.h"
#include "base/text.h"
#include "hub/safetensors.h"

namespace shardfit {
namespace {

constexpr const char* kHeadName = "lm_head.weight";
constexpr std::string_view kMismatchRemedy = "Check that config.json and the weights come from the same model.";

struct Located {
  Path file;
  SafetensorsEntry entry;
};
using Stored = std::map<std::string, Located>;

// A dangling link counts, so that opening it reports it.
bool is_there(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

void add_file(const Path& file, Stored& stored) {
  for (const auto& [name, entry] : read_safetensors_header(file)) {
    if (const auto [first, added] = stored.emplace(name, Located{file, entry}); !added) {
      throw UserError(
          fmt::format("{}: tensor {} is also in {}. The shards come from different saves: download the "
                      "model again.",
                      file.string(), in_quotes(name), first->second.file.filename().string()));
    }
  }
}

Stored read_shards(const Path& folder) {
  const std::map<std::string, std::string> index = read_shard_index(folder / kShardIndexFile);
  std::set<std::string> shards;
  for (const auto& [name, shard] : index) shards.insert(shard);
  Stored stored;
  for (const std::string& shard : shards) {
    if (!is_there(folder / shard)) {
      throw UserError(fmt::format("{}: this shard is missing, though {} lists it. Download it again.",
                                  (folder / shard).string(), kShardIndexFile));
    }
    add_file(folder / shard, stored);
  }
  return stored;
}

Stored read_headers(const Path& folder) {
  if (is_there(folder / kWeightsFile)) {
    Stored stored;
    add_file(folder / kWeightsFile, stored);
    return stored;
  }
  if (is_there(folder / kShardIndexFile)) return read_shards(folder);
  if (is_there(folder / "pytorch_model.bin") || is_there(folder / "pytorch_model.bin.index.json")) {
    throw UserError(only_pickled_weights(folder.string()));
  }
  throw UserError(
      fmt::format("{}: the folder has no weights: neither {} nor {}. Download them, or give the model's "
                  "Hugging Face id.",
                  folder.string(), kWeightsFile, kShardIndexFile));
}

std::string shape_text(const std::vector<int64_t>& shape) {
  constexpr std::size_t kShown = 8;
  std::vector<std::string> extents;
  for (std::size_t i = 0; i < shape.size() && i <= kShown; ++i) {
    extents.push_back(i < kShown ? std::to_string(shape[i]) : "...");
  }
  return fmt::format("[{}]", join(extents));
}

// A model saved without its head class has no "model." in its names. A tied matrix may be stored as the head alone.
Stored::iterator find_tensor(Stored& stored, const std::string& name, const ModelSpec& spec) {
  auto found = stored.find(name);
  if (found == stored.end() && name != kHeadName) found = stored.find(name.substr(name.find('.') + 1));
  if (found == stored.end() && !spec.head && name == spec.embedding.name) found = stored.find(kHeadName);
  return found;
}

StoredTensor checked(const Located& located, const TensorSpec& tensor) {
  const SafetensorsEntry& entry = located.entry;
  if (!entry.dtype) {
    throw UserError(
        fmt::format("{}: tensor {} has type {}, and only F32, BF16 and F16 can be trained. Use the "
                    "model's 16-bit release.",
                    located.file.string(), tensor.name, in_quotes(entry.type_name)));
  }
  if (entry.shape != tensor.shape) {
    throw UserError(fmt::format("{}: tensor {} has shape {}, but config.json implies {}. {}", located.file.string(),
                                tensor.name, shape_text(entry.shape), shape_text(tensor.shape), kMismatchRemedy));
  }
  return {located.file, entry.offset, *entry.dtype};
}

}  // namespace

WeightIndex index_weights(const Path& model_folder, const ModelSpec& spec) {
  Stored stored = read_headers(model_folder);
  WeightIndex index;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    const auto found = find_tensor(stored, tensor.name, spec);
    if (found == stored.end()) {
      throw UserError(fmt::format("{}: the weights lack tensor {}. {}", model_folder.string(), tensor.name,
                                  tensor.name == kHeadName
                                      ? "If the head is the embedding, set tie_word_embeddings to true in config.json."
                                      : kMismatchRemedy));
    }
    index.emplace(tensor.name, checked(found->second, tensor));
    stored.erase(found);
  }

  // What may be left: rotary tables, which the config determines, and the second copy of a tied matrix.
  for (const auto& [name, located] : stored) {
    if (name.ends_with(".inv_freq") || name == kHeadName) continue;
    throw UserError(fmt::format("{}: tensor {} is no part of the model that config.json describes. {}",
                                located.file.string(), in_quotes(name), kMismatchRemedy));
  }
  return index;
}

}  // namespace shardfit
