#include "run/gguf_export.h"

#include <nlohmann/json.hpp>

#include "checkpoint/output_folder.h"
#include "checkpoint/result_files.h"
#include "companion/companion.h"

namespace shardfit {

FileNames gguf_file_names(const std::string& type) {
  return type.empty() ? FileNames{} : FileNames{"model-" + type + ".gguf", "Modelfile"};
}

void check_gguf_can_hold(const Path& model_folder, const Path& tokenizer_folder) {
  Companion("llama_cpp")
      .call("check", {{"model_folder", model_folder.string()}, {"tokenizer_folder", tokenizer_folder.string()}});
}

void write_gguf(const Path& folder, const std::string& type) {
  const FileNames names = gguf_file_names(type);
  const Path staging = folder / kPartialResult;  // The next export clears it, if this one is killed.
  const Path staged = staging / names.front();
  std::filesystem::create_directory(staging);
  try {
    const std::vector<Path> weights = weight_files_in(folder);
    Json files = Json::array();
    for (const Path& file : weights) {
      if (file.extension() == ".safetensors") files.push_back(file.string());
    }
    const Json request = {{"folder", folder.string()},
                          {"weight_files", files},
                          {"file", staged.string()},
                          {"name", names.front()},
                          {"kind", type}};
    const std::string modelfile = Companion("llama_cpp").call("convert", request);
    sync_path(staged);
    OwnFiles own(folder);
    own.claim({names.front()}, OwnFiles::Part::kModel);
    std::filesystem::rename(staged, folder / names.front());
    own.record({names.front()}, OwnFiles::Part::kModel);
    own.write(names.back(), modelfile, OwnFiles::Part::kModel);
  } catch (const std::exception&) {
    std::filesystem::remove_all(staging);
    throw;
  }
  std::filesystem::remove_all(staging);
}

}  // namespace shardfit
