#include "arch/wrapper.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "arch/experts.h"
#include "arch/family.h"

namespace shardfit {
namespace {

struct Wrapper {
  std::string_view model_type;
  const char* defaults;      // JSON: what the section may leave out, beyond the defaults of the decoder's family.
  const char* fixed = "{}";  // JSON: what makes that family this model's decoder, whatever the section says.
  bool may_be_flat = false;  // The decoder's keys may stand at the top of the file.
};

constexpr const char* kQwen2Defaults = R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
                                           "max_window_layers": 80})";

constexpr std::array kWrappers = {
    Wrapper{"gemma3", R"({"model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": 2304,
                          "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8})"},
    Wrapper{"mistral3", R"({"model_type": "mistral"})"},
    Wrapper{"qwen2_vl", kQwen2Defaults, R"({"model_type": "qwen2"})", true},
    Wrapper{"qwen2_5_vl", kQwen2Defaults, R"({"model_type": "qwen2"})", true},
    Wrapper{"qwen3_vl", R"({"rope_theta": 5e5, "max_position_embeddings": 128000})",
            R"({"model_type": "qwen3", "use_sliding_window": false})"},
    Wrapper{"qwen3_vl_moe", R"({"rope_theta": 5e5, "max_position_embeddings": 128000, "num_key_value_heads": 16,
                                "num_experts_per_tok": 4, "moe_intermediate_size": 1408})",
            R"({"model_type": "qwen3_moe", "use_sliding_window": false, "norm_topk_prob": true})"},
    Wrapper{"qwen3_5", R"({"model_type": "qwen3_5_text"})"},
    Wrapper{"qwen3_5_moe", R"({"model_type": "qwen3_5_moe_text"})"},
};

constexpr std::array kTowerModules = {"vision_tower.", "multi_modal_projector.", "visual."};

}  // namespace

std::optional<ConfigFile> unwrap(const ConfigFile& config) {
  const auto* wrapper = std::ranges::find(kWrappers, config.text("model_type", ""), &Wrapper::model_type);
  if (wrapper == kWrappers.end()) return std::nullopt;
  std::optional<ConfigFile> text = config.section(kTextSection);
  if (!text && wrapper->may_be_flat) text = config;
  if (!text) config.reject(kTextSection, "is missing");
  const Json defaults = Json::parse(wrapper->defaults);
  for (const auto& [key, value] : defaults.items()) {
    if (!text->has(key)) text = text->with(key, value);
  }
  const Json fixed = Json::parse(wrapper->fixed);
  for (const auto& [key, value] : fixed.items()) text = text->with(key, value);
  // The head is the wrapper's, which ties it by its own key, and caps no logits. The older ones heed either key.
  if (const char* tie = "tie_word_embeddings"; config.has(tie)) {
    text = text->with(tie, config.flag(tie, false) || (wrapper->may_be_flat && text->flag(tie, false)));
  }
  return text->with("final_logit_softcapping", nullptr);
}

void wrap(ModelSpec& spec) {
  spec.decoder_module = "language_model.";
  spec.store_under(spec.base_prefix + spec.decoder_module);
  for (const char* module : kTowerModules) {
    spec.unused_prefixes.insert(spec.unused_prefixes.end(), {module, spec.base_prefix + module});
  }
  spec.base_prefix = spec.stored_prefix;
  if (spec.wrapper_type == "qwen3_vl_moe") {
    for (ExpertsSpec* experts : branches_of<ExpertsSpec>(spec)) {
      experts->fused = experts->lies_either_way = true;
      experts->peft_knows_split_names = false;
    }
  }
}

}  // namespace shardfit
