// The towers of Qwen's models and of Gemma 3, from vision_config and the processor's files.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "arch/family.h"
#include "arch/rotary.h"
#include "arch/tower.h"
#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr const char* kVisionSection = "vision_config";
constexpr int64_t kMaxPatchSide = 256;
constexpr int64_t kMaxMerge = 16;
constexpr int64_t kMaxImageSide = 16384;

int32_t small_integer(const ConfigFile& config, const std::string& key, int64_t most, int64_t fallback) {
  return static_cast<int32_t>(config.integer(key, 1, most, fallback));
}

int32_t token_id(const ConfigFile& config, const std::string& key, int64_t fallback) {
  return static_cast<int32_t>(config.integer(key, 0, kMaxVocabulary, fallback));
}

// Of a key whose value is the square of the result.
int64_t read_side(const ConfigFile& config, const std::string& key, int64_t fallback) {
  const int64_t area = config.integer(key, 1, int64_t{1} << 20, fallback);
  const int64_t side = std::llround(std::sqrt(static_cast<double>(area)));
  if (side * side != area) config.reject(key, fmt::format("is {}, but must be a square number", area));
  return side;
}

Activation read_tower_activation(const ConfigFile& vision, const std::string& fallback) {
  const std::string name = vision.text("hidden_act", fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  if (name == "quick_gelu") return Activation::kQuickGelu;
  vision.reject("hidden_act",
                fmt::format("is {}, but must be silu, gelu, gelu_pytorch_tanh or quick_gelu", in_quotes(name)));
}

AttentionSpec read_tower_heads(const ConfigFile& vision, const std::string& key, int64_t fallback, int64_t hidden) {
  const int64_t heads = vision.integer(key, 1, kMaxHeads, fallback);
  if (hidden % heads != 0) vision.reject(key, fmt::format("is {}, but must divide the width, {}", heads, hidden));
  return {.heads = heads,
          .kv_heads = heads,
          .head_dim = implied_head_dim(vision, hidden, heads, key),
          .qkv_bias = true,
          .out_bias = true,
          .both_ways = true};
}

void require_rgb(const ConfigFile& vision, const std::string& key) { vision.integer(key, 3, 3, 3); }

// ---- Qwen

// The frequencies that take an image token's row and its column, in place of the image's position.
void read_decoder_axes(const ConfigFile& text, bool interleaved, std::vector<int64_t> sections, ModelSpec& spec) {
  const std::string key = "mrope_section";
  const ConfigFile holder = text.section("rope_scaling").value_or(text.section("rope_parameters").value_or(text));
  if (holder.has(key)) sections = holder.integers(key, 0, kMaxHeadDim);
  const int64_t pairs = std::ssize(spec.rotary.frequencies);
  if (sections.size() != 3 || (!interleaved && sections[0] + sections[1] + sections[2] != pairs)) {
    holder.reject(key, fmt::format("must be three numbers that add up to {}", pairs));
  }
  if (spec.rotary_tables() > 1) throw UserError(text.about("shardfit lacks longrope on the positions of images."));
  if (interleaved) {
    spec.rotary_axes = {{1, std::min(3 * sections[1], pairs), 3}, {2, std::min(3 * sections[2], pairs), 3}};
  } else {
    spec.rotary_axes = {{sections[0], sections[0] + sections[1]}, {sections[0] + sections[1], pairs}};
  }
}

// All that the generations share. The stack has its width and its kind of norm.
void read_qwen_tower(const ConfigFile& config, const ConfigFile& vision, int64_t default_depth, const MlpSpec& mlp,
                     TowerSpec& tower) {
  require_rgb(vision, "in_channels");
  ImageFormat& format = tower.format;
  format.merge = small_integer(vision, "spatial_merge_size", kMaxMerge, 2);
  format.frames = small_integer(vision, "temporal_patch_size", kMaxMerge, 2);
  format.token_id = token_id(config, "image_token_id", format.token_id);
  format.start_id = token_id(config, "vision_start_token_id", format.start_id);
  format.end_id = token_id(config, "vision_end_token_id", format.end_id);

  ModelSpec& stack = tower.stack;
  stack.layers = vision.integer("depth", 1, kMaxLayers, default_depth);
  stack.norm_epsilon = 1e-6;
  AttentionSpec attention = read_tower_heads(vision, "num_heads", 16, stack.hidden);
  if (attention.head_dim % 4 != 0) vision.reject("num_heads", "must give heads whose size is a multiple of 4");
  attention.qkv = {"attn.qkv"};
  attention.out = "attn.proj";
  attention.rotated = attention.head_dim;
  repeat_block(stack, {"norm1", attention}, {"norm2", mlp});
  for (BlockSpec& block : stack.blocks) block.listed_first = {"norm1.", "norm2."};

  // Half of the frequencies are for a patch's row, and the same again for its column.
  const double theta = read_theta(vision.section("rope_parameters").value_or(vision), "rope_theta", 10000);
  const std::vector<float> of_axis = plain_frequencies(theta, attention.head_dim / 2);
  stack.rotary.frequencies = of_axis;
  stack.rotary.frequencies.insert(stack.rotary.frequencies.end(), of_axis.begin(), of_axis.end());
  stack.rotary_axes = {{std::ssize(of_axis), 2 * std::ssize(of_axis)}};

  tower.module = "visual.";
  tower.merger_module = "visual.merger.";
  tower.blocks_module = "visual.blocks.";
  tower.patch_layer = "visual.patch_embed.proj";
}

void read_qwen2_windows(const ConfigFile& vision, TowerSpec& tower) {
  const int64_t token_side = int64_t{tower.format.patch} * tower.format.merge;
  tower.window = vision.integer("window_size", token_side, kMaxImageSide, 112) / token_side;
  const std::string key = "fullatt_block_indexes";
  const std::vector<int64_t> whole =
      vision.has(key) ? vision.integers(key, 0, kMaxLayers) : std::vector<int64_t>{7, 15, 23, 31};
  int64_t layer = 0;
  for (AttentionSpec* attention : branches_of<AttentionSpec>(tower.stack)) {
    if (std::ranges::count(whole, layer++) == 0)
      attention->square = tower.window * tower.window * tower.patches_per_token();
  }
}

void read_qwen2_tower(const ConfigFile& config, const ConfigFile& vision, bool is_2_5, TowerSpec& tower) {
  tower.format = {.family = ImageFormat::Family::kQwen2,
                  .patch = small_integer(vision, "patch_size", kMaxPatchSide, 14),
                  .token_id = 151655,
                  .start_id = 151652,
                  .end_id = 151653,
                  .mean = {0.48145466F, 0.4578275F, 0.40821073F},
                  .deviation = {0.26862954F, 0.26130258F, 0.27577711F}};
  ModelSpec& stack = tower.stack;
  tower.output = vision.integer(is_2_5 ? "out_hidden_size" : "hidden_size", 1, kMaxHidden, 3584);
  if (is_2_5) {
    stack.hidden = vision.integer("hidden_size", 1, kMaxHidden, 3584);
    read_qwen_tower(config, vision, 32,
                    {.width = vision.integer("intermediate_size", 1, kMaxMlp, 3420),
                     .in = {"mlp.gate_proj", "mlp.up_proj"},
                     .out = "mlp.down_proj",
                     .bias = true,
                     .activation = read_tower_activation(vision, "silu")},
                    tower);
    read_qwen2_windows(vision, tower);
  } else {
    stack.hidden = vision.integer("embed_dim", 1, kMaxHidden, 1280);
    stack.norm = NormKind::kLayer;
    read_qwen_tower(config, vision, 32,
                    {.width = stack.hidden * vision.integer("mlp_ratio", 1, kMaxMlp / stack.hidden, 4),
                     .in = {"mlp.fc1"},
                     .out = "mlp.fc2",
                     .bias = true,
                     .gated = false,
                     .activation = read_tower_activation(vision, "quick_gelu")},
                    tower);
  }
  tower.mergers = {{.source = stack.layers - 1,
                    .patch_norm = "visual.merger.ln_q",
                    .in = "visual.merger.mlp.0",
                    .out = "visual.merger.mlp.2"}};
}

void read_deepstack(const ConfigFile& vision, int64_t decoder_layers, TowerSpec& tower) {
  const std::string key = "deepstack_visual_indexes";
  const std::vector<int64_t> sources =
      vision.has(key) ? vision.integers(key, 0, kMaxLayers) : std::vector<int64_t>{8, 16, 24};
  if (std::ranges::adjacent_find(sources, std::greater_equal()) != sources.end() ||
      std::ssize(sources) > decoder_layers || (!sources.empty() && sources.back() >= tower.stack.layers)) {
    vision.reject(key, "must list blocks of the tower in rising order, and no more than the decoder has layers");
  }
  tower.deepstack_module = "visual.deepstack_merger_list.";
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto name = [&](const char* part) { return fmt::format("{}{}.{}", tower.deepstack_module, i, part); };
    tower.mergers.push_back(
        {.source = sources[i], .token_norm = name("norm"), .in = name("linear_fc1"), .out = name("linear_fc2")});
  }
}

void read_qwen3_tower(const ConfigFile& config, const ConfigFile& vision, bool is_3_5, TowerSpec& tower) {
  tower.format = {.family = ImageFormat::Family::kQwen3,
                  .patch = small_integer(vision, "patch_size", kMaxPatchSide, 16),
                  .token_id = is_3_5 ? 248056 : 151655,
                  .start_id = is_3_5 ? 248053 : 151652,
                  .end_id = is_3_5 ? 248054 : 151653,
                  .mean = {0.5F, 0.5F, 0.5F},
                  .deviation = {0.5F, 0.5F, 0.5F}};
  tower.output = vision.integer("out_hidden_size", 1, kMaxHidden, 3584);
  tower.stack.hidden = vision.integer("hidden_size", 1, kMaxHidden, 1152);
  tower.stack.norm = NormKind::kLayer;
  read_qwen_tower(config, vision, 27,
                  {.width = vision.integer("intermediate_size", 1, kMaxMlp, 4304),
                   .in = {"mlp.linear_fc1"},
                   .out = "mlp.linear_fc2",
                   .bias = true,
                   .gated = false,
                   .activation = read_tower_activation(vision, "gelu_pytorch_tanh")},
                  tower);
  tower.patch_bias = true;
  tower.position_table = "visual.pos_embed.weight";
  tower.position_side = read_side(vision, "num_position_embeddings", 2304);
  tower.mergers = {{.source = tower.stack.layers - 1,
                    .patch_norm = "visual.merger.norm",
                    .in = "visual.merger.linear_fc1",
                    .out = "visual.merger.linear_fc2"}};
}

// ---- Gemma 3, whose tower is SigLIP

void read_gemma3_tower(const ConfigFile& config, const ConfigFile& vision, TowerSpec& tower) {
  if (const std::string type = "siglip_vision_model"; vision.text("model_type", type) != type) {
    vision.reject("model_type", "must be " + type);
  }
  require_rgb(vision, "num_channels");
  const int32_t patch = small_integer(vision, "patch_size", kMaxPatchSide, 16);
  const int32_t side = small_integer(vision, "image_size", kMaxImageSide, 224);
  const int64_t tokens = read_side(config, "mm_tokens_per_image", 256);
  if (side % (patch * tokens) != 0) {
    vision.reject("image_size", fmt::format("is {}, but must be a multiple of {}", side, patch * tokens));
  }
  tower.format = {.family = ImageFormat::Family::kGemma3,
                  .patch = patch,
                  .merge = static_cast<int32_t>(side / patch / tokens),
                  .fixed_side = side,
                  .token_id = token_id(config, "image_token_index", 262144),
                  .start_id = token_id(config, "boi_token_index", 255999),
                  .end_id = token_id(config, "eoi_token_index", 256000),
                  .mean = {0.5F, 0.5F, 0.5F},
                  .deviation = {0.5F, 0.5F, 0.5F}};

  ModelSpec& stack = tower.stack;
  stack.hidden = vision.integer("hidden_size", 1, kMaxHidden, 768);
  stack.layers = vision.integer("num_hidden_layers", 1, kMaxLayers, 12);
  stack.norm = NormKind::kLayer;
  stack.norm_epsilon = vision.positive("layer_norm_eps", 1e-6);
  if (vision.is_set("attention_dropout")) vision.reject("attention_dropout", "must be 0");
  AttentionSpec attention = read_tower_heads(vision, "num_attention_heads", 12, stack.hidden);
  attention.qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  attention.out = "self_attn.out_proj";
  const MlpSpec mlp{.width = vision.integer("intermediate_size", 1, kMaxMlp, 3072),
                    .in = {"mlp.fc1"},
                    .out = "mlp.fc2",
                    .bias = true,
                    .gated = false,
                    .activation = read_tower_activation(vision, "gelu_pytorch_tanh")};
  repeat_block(stack, {"layer_norm1", attention}, {"layer_norm2", mlp});
  for (BlockSpec& block : stack.blocks) block.listed_first = {"layer_norm1.", "self_attn.k_proj.", "self_attn.v_proj."};

  tower.module = "vision_tower.";
  tower.merger_module = "multi_modal_projector.";
  tower.blocks_module = "vision_tower.encoder.layers.";
  tower.patch_layer = "vision_tower.embeddings.patch_embedding";
  tower.patch_bias = true;
  tower.position_table = "vision_tower.embeddings.position_embedding.weight";
  tower.position_side = side / patch;
  tower.mergers = {{.source = stack.layers - 1,
                    .patch_norm = "vision_tower.post_layernorm",
                    .averages = true,
                    .token_norm = "multi_modal_projector.mm_soft_emb_norm",
                    .token_norm_kind = NormKind::kRmsPlusOne,
                    .matrix = "multi_modal_projector.mm_input_projection_weight"}};
  tower.tokens_attend_both_ways = true;
}

// ---- The processor

std::optional<ConfigFile> image_processor_in(const Path& folder) {
  if (const Path whole = folder / "processor_config.json"; is_file(whole)) {
    if (std::optional<ConfigFile> section = ConfigFile(whole).section("image_processor")) return section;
  }
  const Path own = folder / "preprocessor_config.json";
  return is_file(own) ? std::optional(ConfigFile(own)) : std::nullopt;
}

void read_normalisation(const ConfigFile& processor, ImageFormat& format) {
  const auto read = [&processor](const std::string& key, std::array<float, 3>& channels) {
    if (!processor.has(key)) return;
    std::ranges::transform(processor.numbers(key, 3), channels.begin(),
                           [](double value) { return static_cast<float>(value); });
  };
  read("image_mean", format.mean);
  read("image_std", format.deviation);
  if (std::ranges::min(format.deviation) <= 0) processor.reject("image_std", "must be positive");
  if (!processor.flag("do_normalize", true)) {
    format.mean = {};
    format.deviation = {1, 1, 1};
  }
  format.rescale =
      processor.flag("do_rescale", true) ? static_cast<float>(processor.positive("rescale_factor", 1.0 / 255)) : 1;
}

void read_known_tower(const ConfigFile& config, const ConfigFile& text, ModelSpec& spec) {
  const std::optional<ConfigFile> vision = config.section(kVisionSection);
  if (!vision) config.reject(kVisionSection, "is missing");
  const std::string& type = spec.wrapper_type;
  TowerSpec tower{.output = spec.hidden};
  if (type.starts_with("qwen2")) {
    read_qwen2_tower(config, *vision, type == "qwen2_5_vl", tower);
    read_decoder_axes(text, /*interleaved=*/false, {16, 24, 24}, spec);
  } else if (type.starts_with("qwen3_vl")) {
    read_qwen3_tower(config, *vision, /*is_3_5=*/false, tower);
    read_deepstack(*vision, spec.layers, tower);
    read_decoder_axes(text, /*interleaved=*/true, {24, 20, 20}, spec);
  } else if (type.starts_with("qwen3_5")) {
    read_qwen3_tower(config, *vision, /*is_3_5=*/true, tower);
    read_decoder_axes(text, /*interleaved=*/true, {11, 11, 10}, spec);
  } else if (type == "gemma3") {
    read_gemma3_tower(config, *vision, tower);
  } else {
    throw UserError(config.about(fmt::format("shardfit lacks the vision tower of {}.", type)));
  }
  if (tower.output != spec.hidden) {
    config.reject(kVisionSection,
                  fmt::format("gives vectors of {}, but the decoder's hidden_size is {}", tower.output, spec.hidden));
  }
  if (const std::optional<ConfigFile> processor = image_processor_in(config.folder())) {
    read_normalisation(*processor, tower.format);
  }
  tower.stack.is_tower = true;
  tower.store_under("model.", "");
  spec.images = tower.format;
  spec.tower = std::make_shared<const TowerSpec>(std::move(tower));
}

}  // namespace

// A job on text does not need the tower, and so must not fail over it.
void read_tower(const ConfigFile& config, const ConfigFile& text, ModelSpec& spec) {
  try {
    read_known_tower(config, text, spec);
  } catch (const UserError& error) {
    spec.no_images = error.what();
  }
}

}  // namespace shardfit
