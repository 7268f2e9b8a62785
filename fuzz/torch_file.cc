// The input is a zip archive as torch.save writes it. Anything else is taken for the pickle inside one, so that a
// pickle can change its length without breaking the archive around it.
#include "weights/torch_file.h"

#include "fuzz.h"

namespace shardfit {
namespace {

std::string field(uint64_t value, std::size_t width) { return {reinterpret_cast<const char*>(&value), width}; }

std::string archive_around(std::string_view pickle) {
  const std::string storage(64, 'w');
  std::string members;
  std::string directory;
  const auto add = [&](const std::string& name, std::string_view content) {
    directory += "PK\1\2" + std::string(16, '\0') + field(content.size(), 4) + field(content.size(), 4) +
                 field(name.size(), 2) + std::string(12, '\0') + field(members.size(), 4) + name;
    members += "PK\3\4" + std::string(22, '\0') + field(name.size(), 2) + field(0, 2) + name + std::string(content);
  };
  add("x/data.pkl", pickle);
  for (const char* name : {"x/data/0", "x/data/1", "x/data/2"}) add(name, storage);
  return members + directory + "PK\5\6" + std::string(8, '\0') + field(directory.size(), 4) + field(members.size(), 4) +
         field(0, 2);
}

void read(std::string_view input) {
  const std::string content = input.starts_with("PK") ? std::string(input) : archive_around(input);
  const fuzz::Folder folder;
  for (const auto& [name, entry] : read_torch_file(folder.write("pytorch_model.bin", content))) {
    SHARDFIT_ASSERT(entry.offset.count >= 0 && entry.size.count >= 0);
    const bool read_in_place = entry.row_major && entry.size.count > 0;
    SHARDFIT_ASSERT(!read_in_place || entry.size.count <= std::ssize(content) - entry.offset.count);
  }
}

}  // namespace
}  // namespace shardfit

int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  return shardfit::fuzz::accept_or_refuse([&] { shardfit::read(shardfit::fuzz::as_text(data, size)); });
}
