#include "generate/decoding.h"

#include <fmt/core.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "arch/config_file.h"
#include "arch/stop_tokens.h"
#include "base/json.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultTopK = 50;
constexpr int64_t kDefaultNewTokens = 1024;
constexpr int64_t kMostTokens = std::numeric_limits<int32_t>::max();

// A model from before generation_config.json has these settings in config.json.
Path find_settings(const Job& job, const Path& model_folder) {
  std::vector<Path> folders = job.tuning.adapters;
  folders.push_back(model_folder);
  for (const Path& folder : folders) {
    std::error_code absent;
    if (Path file = folder / "generation_config.json"; std::filesystem::exists(file, absent)) return file;
  }
  return model_folder / "config.json";
}

Sampling read_sampling(const GenerationSettings& given, const ConfigFile& file) {
  Sampling sampling;
  sampling.repetition_penalty =
      given.repetition_penalty ? *given.repetition_penalty : file.positive("repetition_penalty", 1);
  const bool implied = given.temperature || given.top_p || given.top_k;
  if (!(given.sample ? *given.sample : implied || file.flag("do_sample", false))) return sampling;
  sampling.temperature = given.temperature ? *given.temperature : file.non_negative("temperature", 1);
  sampling.top_p = given.top_p ? *given.top_p : file.non_negative("top_p", 1);
  sampling.top_k =
      given.top_k ? *given.top_k : std::max<int64_t>(file.integer("top_k", -1, kMostTokens, kDefaultTopK), 0);
  return sampling;
}

std::vector<std::string> settings_not_applied(const Json& settings) {
  const Json neutral = {{"num_beams", 1},
                        {"no_repeat_ngram_size", 0},
                        {"min_length", 0},
                        {"min_new_tokens", 0},
                        {"min_p", 0},
                        {"typical_p", 1},
                        {"epsilon_cutoff", 0},
                        {"eta_cutoff", 0},
                        {"penalty_alpha", 0},
                        {"bad_words_ids", {}},
                        {"suppress_tokens", {}},
                        {"begin_suppress_tokens", {}},
                        {"sequence_bias", {}},
                        {"stop_strings", {}},
                        {"forced_eos_token_id", {}},
                        {"forced_bos_token_id", {}}};
  std::vector<std::string> names;
  for (const auto& item : neutral.items()) {
    const Json value = settings.value(item.key(), Json());
    if (!value.empty() && value != item.value()) names.push_back(item.key());
  }
  return names;
}

}  // namespace

Decoding choose_decoding(const Job& job, const Path& model_folder, std::vector<int32_t> template_stops,
                         std::vector<std::string>& warnings) {
  const Path path = find_settings(job, model_folder);
  const ConfigFile file(path);
  const Json settings = read_json_object(path);
  const GenerationSettings& given = job.generation;
  Decoding decoding{
      read_sampling(given, file),
      given.max_new_tokens ? *given.max_new_tokens : file.integer("max_new_tokens", 1, kMostTokens, kDefaultNewTokens),
      std::move(template_stops), given.skip_special_tokens};
  for (const int32_t id : read_stop_ids(path.parent_path())) decoding.stop_ids.push_back(id);
  if (const std::vector<std::string> names = settings_not_applied(settings); !names.empty()) {
    warnings.push_back(
        file.about(fmt::format("shardfit does not apply {}, so its answers may differ from those of "
                               "transformers.",
                               join(names))));
  }
  return decoding;
}

std::string describe(const Sampling& sampling) {
  std::string text = sampling.temperature == 0 ? "greedy" : fmt::format("temperature {:g}", sampling.temperature);
  if (sampling.temperature > 0 && sampling.top_p < 1) text += fmt::format(", top_p {:g}", sampling.top_p);
  if (sampling.temperature > 0 && sampling.top_k > 0) text += fmt::format(", top_k {}", sampling.top_k);
  if (sampling.repetition_penalty != 1) text += fmt::format(", repetition_penalty {:g}", sampling.repetition_penalty);
  return text;
}

}  // namespace shardfit
