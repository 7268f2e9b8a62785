#include "arch/wrapper.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace shardfit {
namespace {

struct Wrapper {
  std::string_view model_type;
  const char* defaults;  // JSON: what the section may leave out, beyond the defaults of the decoder's family.
};

constexpr std::array kWrappers = {
    Wrapper{"gemma3", R"({"model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": 2304,
                          "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8})"},
    Wrapper{"mistral3", R"({"model_type": "mistral"})"},
    Wrapper{"qwen3_5", R"({"model_type": "qwen3_5_text"})"},
    Wrapper{"qwen3_5_moe", R"({"model_type": "qwen3_5_moe_text"})"},
};

constexpr std::array kTowerModules = {"vision_tower.", "multi_modal_projector.", "visual."};

}  // namespace

std::optional<ConfigFile> unwrap(const ConfigFile& config) {
  const auto* wrapper = std::ranges::find(kWrappers, config.text("model_type", ""), &Wrapper::model_type);
  if (wrapper == kWrappers.end()) return std::nullopt;
  std::optional<ConfigFile> text = config.section(kTextSection);
  if (!text) config.reject(kTextSection, "is missing");
  const Json defaults = Json::parse(wrapper->defaults);
  for (const auto& [key, value] : defaults.items()) {
    if (!text->has(key)) text = text->with(key, value);
  }
  // The head is the wrapper's, which ties it by its own key, and caps no logits.
  if (const char* tie = "tie_word_embeddings"; config.has(tie)) text = text->with(tie, config.flag(tie, false));
  return text->with("final_logit_softcapping", nullptr);
}

void wrap(ModelSpec& spec) {
  spec.decoder_module = "language_model.";
  spec.store_under(spec.base_prefix + spec.decoder_module);
  for (const char* module : kTowerModules) {
    spec.unused_prefixes.insert(spec.unused_prefixes.end(), {module, spec.base_prefix + module});
  }
  spec.base_prefix = spec.stored_prefix;
}

}  // namespace shardfit
