#include "run/inputs.h"

#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/output_folder.h"
#include "tuning/lora_config.h"

namespace shardfit {

Path locate(const ModelSettings& model, ModelFiles files, bool show_progress) {
  const ModelSource source = model.hub == Hub::kHuggingFace  ? ModelSource::kHuggingFace
                             : model.hub == Hub::kModelScope ? ModelSource::kModelScope
                                                             : ModelSource::kAny;
  return locate_model({model.name_or_path, model.revision, model.cache_dir, files, show_progress, source,
                       model.hugging_face_token, model.modelscope_token});
}

ModelSettings base_of_adapter(const Path& folder, ModelSettings model) {
  const Path file = folder / kAdapterConfigFile;
  if (!is_there(file)) return model;
  const LoraConfig config = read_lora_config(folder);
  if (config.base_model.empty())
    throw UserError(file.string() + ": base_model_name_or_path is empty. Name the model as well.");
  model.name_or_path = config.base_model;
  if (model.revision == "main") model.revision = config.revision;
  return model;
}

std::string model_in_run(const std::string& word) {
  Path run = word;
  if (holds_result(run)) return word;
  if (const std::vector<Path> versions = version_folders_in(run); !versions.empty()) run = versions.front();
  const std::vector<Path> checkpoints = checkpoints_in(run);
  if (checkpoints.empty()) return word;
  log_note("the model is the run's latest checkpoint, " + checkpoints.front().string() + ".");
  return checkpoints.front();
}

void log_remarks(const std::vector<std::string>& notes, const std::vector<std::string>& warnings) {
  for (const std::string& note : notes) log_note(note);
  for (const std::string& warning : warnings) log_warning(warning);
}

void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw RunError("cannot write to standard output: " + system_error_text() + ".");
  }
}

}  // namespace shardfit
