#include "weights/weight_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "weights/quantized.h"
#include "weights/torch_file.h"

namespace shardfit {
namespace {

// A dangling link counts, so that opening it reports it.
bool has_entry(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

const char* entry_point_in(const Path& folder, bool (*exists)(const Path&)) {
  const auto* found = std::ranges::find_if(kWeightEntryPoints, [&](const char* name) { return exists(folder / name); });
  return found == kWeightEntryPoints.end() ? nullptr : *found;
}

void add_file(const Path& file, FolderEntries& entries) {
  for (const auto& [name, entry] : read_tensor_entries(file)) {
    if (const auto [first, added] = entries.emplace(name, FolderEntry{file, entry}); !added) {
      throw UserError(
          fmt::format("{}: tensor {} is also in {}. The shards come from different saves: download the model again.",
                      file.string(), in_quotes(name), first->second.file.filename().string()));
    }
  }
}

bool is_shard_index(std::string_view entry_point) { return entry_point.ends_with(".index.json"); }

}  // namespace

std::vector<std::string> shards_of(const Path& index) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : read_shard_index(index)) shards.insert(shard);
  return {shards.begin(), shards.end()};
}

std::optional<std::string> missing_weight_file(const Path& folder) {
  const char* entry_point = entry_point_in(folder, is_file);
  if (entry_point == nullptr) return kWeightsFile;
  if (!is_shard_index(entry_point)) return std::nullopt;
  for (const std::string& shard : shards_of(folder / entry_point)) {
    if (!is_file(folder / shard)) return shard;
  }
  return std::nullopt;
}

TensorEntries read_tensor_entries(const Path& file) {
  const bool pickled = file.extension() == ".bin" || file.extension() == ".pt" || file.extension() == ".pth";
  return pickled ? read_torch_file(file) : read_safetensors_header(file);
}

FolderEntry coded_entry(std::vector<int64_t> shape, std::shared_ptr<const Coding> coding) {
  Bytes size = size_of(DType::kFloat32);
  for (const int64_t extent : shape) size = size * extent;
  const FileRange codes = coding->ranges().front();
  return {codes.file, {"F32", DType::kFloat32, std::move(shape), codes.offset, size}, std::move(coding)};
}

FolderEntries read_folder_entries(const Path& folder) {
  const char* entry_point = entry_point_in(folder, has_entry);
  if (entry_point == nullptr) {
    throw UserError(fmt::format("{}: the folder has no weights: none of {}. Download them, or give the model's id.",
                                folder.string(), join({kWeightEntryPoints.begin(), kWeightEntryPoints.end()})));
  }
  FolderEntries entries;
  const bool is_sharded = is_shard_index(entry_point);
  for (const std::string& shard :
       is_sharded ? shards_of(folder / entry_point) : std::vector<std::string>{entry_point}) {
    if (!has_entry(folder / shard)) {
      throw UserError(fmt::format("{}: this shard is missing, though {} lists it. Download it again.",
                                  (folder / shard).string(), entry_point));
    }
    add_file(folder / shard, entries);
  }
  fold_bitsandbytes(entries);
  fold_fp8(entries);
  fold_mxfp4(entries);
  return entries;
}

}  // namespace shardfit
