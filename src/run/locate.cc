#include "run/locate.h"

#include <fmt/core.h>

#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "arch/family.h"
#include "base/log.h"
#include "base/text.h"
#include "companion/companion.h"
#include "weights/weight_files.h"

namespace shardfit {
namespace {

using Patterns = std::vector<std::string>;

constexpr std::string_view kIdPrefix = "hf://";
constexpr const char* kConfigFile = "config.json";

// Those that say how a text becomes the model's input. A job without one of them could go wrong in silence.
Patterns text_files() {
  return {"tokenizer.json",
          "tokenizer_config.json",
          "special_tokens_map.json",
          "added_tokens.json",
          "chat_template.jinja",
          "additional_chat_templates/*.jinja",
          "generation_config.json",
          "modules.json",
          "sentence_bert_config.json",
          "config_sentence_transformers.json",
          "*Pooling/config.json",
          "shardfit_embedding.json",
          "plain_tokenizer/*"};
}

// Those that a cache filled by transformers may lack, and whose absence is an error where it matters. The code is
// copied into the saved model, and never run.
Patterns spare_files() {
  return {"vocab.json", "merges.txt", "tokenizer.model",        "ice_text.model",     "qwen.tiktoken",
          "args.json",  "*.py",       "*processor_config.json", "chat_template.json", "SYSTEM_PROMPT.txt"};
}

bool is_id_part(std::string_view part) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789_.-";
  return !part.empty() && part.front() != '.' && lower(part).find_first_not_of(kAllowed) == std::string::npos;
}

bool is_id(std::string_view text) {
  const std::size_t slash = text.find('/');
  return slash != std::string_view::npos && is_id_part(text.substr(0, slash)) && is_id_part(text.substr(slash + 1));
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

// One revision of a model on a hub, and what this process has of it.
class RemoteModel {
 public:
  RemoteModel(const ModelRequest& request, std::string id, bool marked)
      : id_(std::move(id)), revision_(request.revision), source_(marked ? ModelSource::kHuggingFace : request.source) {
    // "saves/run1" has the form of an id. Where "saves" exists, it is far more likely a mistyped path.
    may_be_a_path_ = !marked && is_folder(Path(id_).parent_path());
  }

  Path folder_with(const ModelRequest& request) {
    Call call{request};
    if (folder_.empty()) find(call);
    if (request.files >= ModelFiles::kTokenizer && !has_text_files_) fetch_text_files(call);
    if (request.files == ModelFiles::kWeights) fetch_weights(call);
    return folder_;
  }

 private:
  // What lasts for one request. Python is started only if something must be asked.
  struct Call {
    const ModelRequest& request;
    std::optional<Companion> python;
  };

  Json ask(Call& call, std::string_view function, Json arguments = Json::object()) const {
    const bool on_modelscope = source_ == ModelSource::kModelScope;
    const ModelRequest& request = call.request;
    const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    arguments["repository"] = {
        {"id", id_},
        {"revision", revision_},
        {"cache_dir", or_null(request.cache_dir)},
        {"token", or_null((on_modelscope ? request.modelscope_token : request.hugging_face_token).reveal())},
        {"on_modelscope", on_modelscope}};
    if (!call.python) call.python.emplace("hub");
    return call.python->call(function, arguments);
  }

  void fetch(Call& call, const Patterns& patterns, bool show_progress = false) {
    folder_ = ask(call, "fetch", {{"patterns", patterns}, {"show_progress", show_progress}}).get<std::string>();
  }

  // Such a copy has no need of the network, and is left as it is.
  bool find_in_modelscope_cache(Call& call) {
    const Json found = ask(call, "in_modelscope_cache");
    const Path folder = found.is_null() ? "" : found.get<std::string>();
    if (folder.empty() || !is_file(folder / kConfigFile) || missing_weight_file(folder)) return false;
    if (call.request.show_progress) {
      log_note(fmt::format("Using {} from ModelScope's cache, at {}.", id_, folder.string()));
    }
    folder_ = folder;
    has_text_files_ = true;
    return true;
  }

  void find(Call& call) {
    if (source_ != ModelSource::kHuggingFace && find_in_modelscope_cache(call)) return;
    if (source_ != ModelSource::kModelScope) {
      if (may_be_a_path_ && !ask(call, "in_hugging_face_cache").get<bool>()) {
        throw UserError(
            fmt::format("{0}: there is no such folder. Check the path; if you mean the Hugging Face id, write {1}{0}.",
                        id_, kIdPrefix));
      }
      revision_ = ask(call, "resolve").get<std::string>();
    }
    fetch(call, family_side_files());
  }

  void fetch_text_files(Call& call) {
    fetch(call, text_files());
    try {
      fetch(call, spare_files());
    } catch (const std::runtime_error& error) {
      if (!is_file(folder_ / "tokenizer.json")) throw;
      log_warning(
          fmt::format("{} Going on without the model's code and the other forms of its vocabulary.", error.what()));
    }
    has_text_files_ = true;
  }

  // The first format that the repository has.
  void fetch_weights(Call& call) {
    if (!missing_weight_file(folder_)) return;
    const bool speaks = call.request.show_progress;
    if (speaks) log_line(fmt::format("Downloading the weights of {} to {}", id_, folder_.string()));
    for (const std::string single : {kWeightsFile, kPickledWeightsFile}) {
      const std::string index = single + ".index.json";
      fetch(call, {index});
      Patterns names = is_file(folder_ / index) ? shards_of(folder_ / index) : Patterns{};
      names.push_back(single);
      if (source_ != ModelSource::kModelScope) ask(call, "check_room", {{"names", names}});
      fetch(call, names, speaks && stderr_is_terminal());
      if (is_file(folder_ / single) || is_file(folder_ / index)) return;
    }
  }

  std::string id_;
  std::string revision_;  // On Hugging Face, the commit once it is known.
  ModelSource source_;
  bool may_be_a_path_ = false;
  Path folder_;
  bool has_text_files_ = false;
};

}  // namespace

Path locate_model(const ModelRequest& request) {
  const std::string& name = request.name_or_path;
  if (is_folder(name)) return name;
  if (is_there(name)) {
    throw UserError(fmt::format("{}: this is a file. Give the folder that holds the model's config.json.", name));
  }

  const bool marked = name.starts_with(kIdPrefix);
  const std::string id = marked ? name.substr(kIdPrefix.size()) : name;
  if (!is_id(id)) {
    throw UserError(fmt::format("{}: there is no such folder. Give a model's folder, or an id of the form owner/name.",
                                in_quotes(name, 400)));
  }
  if (!stays_inside_folder(request.revision)) {
    throw UserError(
        fmt::format("{}: {} cannot be a revision. Give a branch, a tag or a commit.", id, in_quotes(request.revision)));
  }

  // A command asks for the tokenizer first, and for the weights once it knows that the job fits.
  static std::mutex mutex;
  static std::map<std::string, RemoteModel> models;
  const std::scoped_lock guard(mutex);
  const std::string key =
      fmt::format("{} {} {} {}", name, request.revision, static_cast<int>(request.source), request.cache_dir.string());
  return models.try_emplace(key, request, id, marked).first->second.folder_with(request);
}

}  // namespace shardfit
