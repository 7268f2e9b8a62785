// The input is a safetensors file, or the index of a sharded model. Lengths are hard to hit by chance, so an input that
// starts with "{" is also tried as a header, with the length in front of it and the bytes after its first NUL as data.
#include "weights/safetensors.h"

#include <algorithm>

#include "fuzz.h"
#include "weights/weight_files.h"

namespace shardfit {
namespace {

void read_weights(const fuzz::Folder& folder, std::string_view content) {
  Bytes total;
  for (const auto& [name, entry] : read_safetensors_header(folder.write(kWeightsFile, content))) {
    SHARDFIT_ASSERT(entry.offset.count >= 8 && entry.size.count >= 0);
    SHARDFIT_ASSERT((entry.offset + entry.size).count <= std::ssize(content));
    total += entry.size;
  }
  SHARDFIT_ASSERT(total.count <= std::ssize(content));

  for (const auto& [name, found] : read_folder_entries(folder.path())) {  // Quantised tensors decode.
    std::vector<float> values(found.coding ? found.entry.size.count / size_of(DType::kFloat32).count : 0);
    if (!values.empty()) found.coding->read(0, values);
  }
}

void read_index(const fuzz::Folder& folder, std::string_view content) {
  for (const auto& [name, shard] : read_shard_index(folder.write(kShardIndexFile, content))) {
    SHARDFIT_ASSERT((folder.path() / shard).lexically_normal().string().starts_with(folder.path().string() + "/"));
  }
}

void read(std::string_view input) {
  const fuzz::Folder folder;
  if (!input.starts_with('{')) return read_weights(folder, input);
  if (input.find("weight_map") != std::string_view::npos) return read_index(folder, input);
  const uint64_t length = std::min(input.find('\0'), input.size());
  read_weights(folder, std::string(reinterpret_cast<const char*>(&length), sizeof length).append(input));
}

}  // namespace
}  // namespace shardfit

int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  return shardfit::fuzz::accept_or_refuse([&] { shardfit::read(shardfit::fuzz::as_text(data, size)); });
}
