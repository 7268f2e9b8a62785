// The two architectures that call themselves chatglm: ChatGLM-6B, and ChatGLM2 with its successors.
#include <fmt/core.h>

#include <cmath>

#include "arch/family.h"
#include "arch/rotary.h"

namespace shardfit {
namespace {

constexpr double kTheta = 10000;
constexpr const char* kChatGlmCodeFile = "modeling_chatglm.py";

// `around` has what both branches have in common.
void set_chatglm_blocks(ModelSpec& spec, const std::string& module, AttentionSpec attention, MlpSpec mlp,
                        const BranchSpec& around) {
  attention.qkv = {module + ".query_key_value"};
  attention.out = module + ".dense";
  attention.rotated = 2 * std::ssize(spec.rotary.frequencies);
  mlp.in = {"mlp.dense_h_to_4h"};
  mlp.out = "mlp.dense_4h_to_h";
  const auto branch = [&](const char* norm, BranchKind kind) {
    return BranchSpec{
        .norm = norm, .kind = std::move(kind), .dropout = around.dropout, .normed_residual = around.normed_residual};
  };
  repeat_block(spec, branch("input_layernorm", attention), branch("post_attention_layernorm", mlp));
}

void read_first_generation(const ConfigFile& config, int64_t heads, ModelSpec& spec) {
  const int64_t head_dim = implied_head_dim(config, spec.hidden, heads);
  spec.max_positions = config.integer("max_sequence_length", 1, kMaxPositions, 2048);
  spec.norm = NormKind::kLayer;
  spec.rotary.frequencies =
      plain_frequencies(kTheta, rotated_width(config, spec, head_dim, 0.5));  // Those of one half.
  if (!config.flag("position_encoding_2d", true)) {
    forbid_training(config, spec, "position_encoding_2d is false. Use a release of ChatGLM-6B, where it is true");
  }

  spec.layer_prefix = "transformer.layers.";
  set_vocabulary(config, spec, "word_embeddings", config.flag("tie_word_embeddings", true));
  set_final_norm(spec, "final_layernorm");
  // The scale is meant as sqrt(2 * layers), but the model's own code never tells a block the depth, so it takes 28.
  set_chatglm_blocks(spec, "attention",
                     {.heads = heads,
                      .kv_heads = heads,
                      .head_dim = head_dim,
                      .qkv_bias = true,
                      .out_bias = true,
                      .qkv_by_head = true,
                      .prefix = true},
                     {.width = config.integer("inner_hidden_size", 1, kMaxMlp),
                      .bias = true,
                      .gated = false,
                      .activation = Activation::kGeluTanh},
                     {.normed_residual = std::sqrt(56.0)});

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

void read_later_rotary(const ConfigFile& config, int64_t head_dim, ModelSpec& spec) {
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
  spec.rotary.frequencies = plain_frequencies(kTheta * ratio / stretch, rotated_width(config, spec, head_dim, 0.5));
  for (float& frequency : spec.rotary.frequencies) frequency /= static_cast<float>(stretch);
}

void read_later_generation(const ConfigFile& config, int64_t heads, ModelSpec& spec) {
  const bool grouped = config.flag("multi_query_attention", false);
  const bool bias = config.flag("add_bias_linear", false);
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = grouped ? read_kv_heads(config, heads, "multi_query_group_num", 1) : heads,
                                .head_dim = config.integer("kv_channels", 1, kMaxHeadDim, 128),
                                .qkv_bias = bias || config.flag("add_qkv_bias", false),
                                .out_bias = bias,
                                .qkv_by_head = !grouped,
                                .rotary_pairs = true,
                                .dropout = config.probability("attention_dropout", 0)};
  spec.max_positions = config.integer("seq_length", 1, kMaxPositions, 2048);
  spec.norm = config.flag("rmsnorm", true) ? NormKind::kRms : NormKind::kLayer;
  if (!config.flag("post_layer_norm", true)) {
    forbid_training(config, spec, "post_layer_norm is false. Use a model that has a final norm");
  }
  if (config.has("vision_config")) forbid_training(config, spec, "it also reads images. Use a model for text alone");

  spec.layer_prefix = "transformer.encoder.layers.";
  spec.head_module = "transformer.output_layer";
  spec.vocabulary_key = "padded_vocab_size";
  set_vocabulary(config, spec, "embedding.word_embeddings", /*tied=*/false);
  set_final_norm(spec, "encoder.final_layernorm");
  read_later_rotary(config, attention.head_dim, spec);
  set_chatglm_blocks(spec, "self_attention", attention,
                     {.width = config.integer("ffn_hidden_size", 1, kMaxMlp), .bias = bias},
                     {.dropout = config.probability("hidden_dropout", 0),
                      .normed_residual = config.flag("apply_residual_connection_post_layernorm", false) ? 1.0 : 0.0});
}

void read_chatglm(const ConfigFile& config, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_layers", 1, kMaxLayers);
  const int64_t heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.norm_epsilon = config.positive("layernorm_epsilon", 1e-5);
  spec.base_prefix = "transformer.";
  if (config.non_negative("quantization_bit", 0) > 0) {
    forbid_training(config, spec, "it is quantized (quantization_bit is not 0). Use its 16-bit release");
  }
  if (config.has("pre_seq_len")) {
    forbid_training(config, spec, "it has a tuned prefix (pre_seq_len is set). Use the model that it was tuned from");
  }
  if (config.has("ffn_hidden_size")) {
    read_later_generation(config, heads, spec);
  } else {
    read_first_generation(config, heads, spec);
  }
}

}  // namespace

std::vector<Family> chatglm_families() { return {{"chatglm", read_chatglm, kChatGlmCodeFile}}; }

}  // namespace shardfit
