// The two architectures that call themselves chatglm: ChatGLM-6B, and ChatGLM2 with its successors.
#include <fmt/core.h>

#include <cmath>

#include "arch/family.h"
#include "arch/rotary.h"

namespace shardfit {
namespace {

constexpr double kTheta = 10000;

void add_layer(ModelSpec& spec, const std::string& attention, bool qkv_bias, bool bias) {
  add_linear(spec, attention + ".query_key_value", spec.qkv_width(), spec.hidden, Role::kQkv, qkv_bias);
  add_linear(spec, attention + ".dense", spec.hidden, spec.attention_width(), Role::kAttentionOut, bias);
  add_linear(spec, "mlp.dense_h_to_4h", spec.mlp_in_width(), spec.hidden, Role::kMlpIn, bias);
  add_linear(spec, "mlp.dense_4h_to_h", spec.hidden, spec.mlp, Role::kMlpOut, bias);
  add_norm(spec, "input_layernorm", Role::kAttentionNorm);
  add_norm(spec, "post_attention_layernorm", Role::kMlpNorm);
}

void read_first_generation(const ConfigFile& config, ModelSpec& spec) {
  spec.kv_heads = spec.heads;
  spec.head_dim = implied_head_dim(config, spec);
  spec.mlp = config.integer("inner_hidden_size", 1, kMaxMlp);
  spec.max_positions = config.integer("max_sequence_length", 1, kMaxPositions, 2048);
  spec.gated_mlp = false;
  spec.norm = NormKind::kLayer;
  spec.activation = Activation::kGeluTanh;
  spec.qkv_by_head = true;
  // Meant as sqrt(2 * layers), but the model's own code never tells a block the depth, so it always takes 28.
  spec.normed_residual_scale = std::sqrt(56.0);
  spec.rotary.frequencies = plain_frequencies(kTheta, rotated_width(config, spec, 0.5));  // Those of one half.
  if (!config.flag("position_encoding_2d", true)) {
    forbid_training(config, spec, "position_encoding_2d is false. Use a release of ChatGLM-6B, where it is true");
  }

  spec.layer_prefix = "transformer.layers.";
  set_vocabulary(config, spec, "word_embeddings", config.flag("tie_word_embeddings", true));
  set_final_norm(spec, "final_layernorm");
  add_layer(spec, "attention", /*qkv_bias=*/true, /*bias=*/true);

  // The earliest release has these ids, and leaves the two masks out of its config.
  const auto id = [&](const char* key, int64_t early) {
    return config.integer(key, 0, spec.vocabulary - 1, early < spec.vocabulary ? std::optional(early) : std::nullopt);
  };
  spec.prefix_end_id = id("bos_token_id", 150004);
  spec.mask_ids = {id("gmask_token_id", 150001), id("mask_token_id", 150000)};
}

// rope_ratio divides the positions in ChatGLM2 and multiplies theta in its successors, and no key tells them apart.
// The model's own code does, and is searched as text. Failing that, GLM-4 is known by its vocabulary.
std::optional<bool> ratio_divides_positions(const ConfigFile& config, const ModelSpec& spec) {
  constexpr int64_t kGlm4Vocabulary = 151552;
  const Path path = config.folder() / kChatGlmCodeFile;
  if (std::error_code ignored; std::filesystem::is_regular_file(path, ignored)) {
    std::string code = read_file(path, mib(16));
    std::erase(code, ' ');
    const bool divides = code.find("/self.rope_ratio") != std::string::npos;
    const bool multiplies = code.find("*self.rope_ratio") != std::string::npos;
    if (divides != multiplies) return divides;
  }
  return spec.vocabulary >= kGlm4Vocabulary ? std::optional(false) : std::nullopt;
}

void read_later_rotary(const ConfigFile& config, ModelSpec& spec) {
  const double ratio = config.positive("rope_ratio", 1);
  if (ratio < 1) config.reject("rope_ratio", "must be at least 1");
  const std::optional<bool> divides = ratio == 1 ? false : ratio_divides_positions(config, spec);
  if (!divides.has_value()) {
    forbid_training(config, spec,
                    fmt::format("rope_ratio means one thing to ChatGLM2 and another to ChatGLM3, and only the model's "
                                "code says which. Put its {} beside config.json",
                                kChatGlmCodeFile));
  }
  const double stretch = divides.value_or(false) ? ratio : 1;
  spec.rotary.frequencies = plain_frequencies(kTheta * ratio / stretch, rotated_width(config, spec, 0.5));
  for (float& frequency : spec.rotary.frequencies) frequency /= static_cast<float>(stretch);
  spec.rotary_pairs = true;
}

void read_later_generation(const ConfigFile& config, ModelSpec& spec) {
  spec.kv_heads = spec.heads;
  spec.qkv_by_head = !config.flag("multi_query_attention", false);
  if (!spec.qkv_by_head) read_kv_heads(config, spec, "multi_query_group_num", 1);
  spec.head_dim = config.integer("kv_channels", 1, kMaxHeadDim, 128);
  spec.mlp = config.integer("ffn_hidden_size", 1, kMaxMlp);
  spec.max_positions = config.integer("seq_length", 1, kMaxPositions, 2048);
  spec.norm = config.flag("rmsnorm", true) ? NormKind::kRms : NormKind::kLayer;
  spec.attention_dropout = config.probability("attention_dropout", 0);
  spec.residual_dropout = config.probability("hidden_dropout", 0);
  if (config.flag("apply_residual_connection_post_layernorm", false)) spec.normed_residual_scale = 1;
  if (!config.flag("post_layer_norm", true)) {
    forbid_training(config, spec, "post_layer_norm is false. Use a model that has a final norm");
  }
  if (config.has("vision_config")) forbid_training(config, spec, "it also reads images. Use a model for text alone");

  spec.layer_prefix = "transformer.encoder.layers.";
  spec.head_module = "transformer.output_layer";
  spec.vocabulary_key = "padded_vocab_size";
  set_vocabulary(config, spec, "embedding.word_embeddings", /*tied=*/false);
  set_final_norm(spec, "encoder.final_layernorm");
  const bool bias = config.flag("add_bias_linear", false);
  add_layer(spec, "self_attention", bias || config.flag("add_qkv_bias", false), bias);
  read_later_rotary(config, spec);
}

}  // namespace

void read_chatglm(const ConfigFile& config, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_layers", 1, kMaxLayers);
  spec.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.norm_epsilon = config.positive("layernorm_epsilon", 1e-5);
  spec.base_prefix = "transformer.";
  if (config.non_negative("quantization_bit", 0) > 0) {
    forbid_training(config, spec, "it is quantized (quantization_bit is not 0). Use its 16-bit release");
  }
  if (config.has("pre_seq_len")) {
    forbid_training(config, spec, "it has a tuned prefix (pre_seq_len is set). Use the model that it was tuned from");
  }
  if (config.has("ffn_hidden_size")) {
    read_later_generation(config, spec);
  } else {
    read_first_generation(config, spec);
  }
}

}  // namespace shardfit
