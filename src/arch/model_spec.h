// The shape of a decoder, from config.json alone.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "arch/block.h"
#include "arch/quantization.h"
#include "base/dtype.h"
#include "base/files.h"
#include "base/image_format.h"

namespace shardfit {

constexpr int64_t kMaxLayers = 1024;

// The rotation of q and k by position.
struct Rotary {
  std::vector<float> frequencies;  // Radians per position, scaling applied. Twice as many dimensions are rotated.
  double multiplier = 1;           // On cos and sin.
};

// The frequencies from `begin` up to `end`, in steps, which turn by another position than the rest.
struct RotaryAxis {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t step = 1;
};

class ConfigFile;
struct TowerSpec;

// What a reward model has in place of an output layer: one number for a text, from its last token.
struct ScoreHead {
  std::vector<TensorSpec> tensors;  // The weight [1, hidden], then the bias if there is one.
  std::string file;                 // That holds them, beside the model or its adapter. Empty: they lie among those.
  double dropout = 0;               // On its input.
  double initial_bound = 0;         // If the files have none, it starts uniform within this.
};

// Each query is multiplied by 1 + gain ln(1 + floor(position / period)). Only where whole heads are rotated.
struct QueryGrowth {
  double gain = 0;
  int64_t period = 0;
};

struct ModelSpec {
  std::string model_type;
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  NormKind norm = NormKind::kRms;        // The final one.
  DType stored_dtype = DType::kFloat32;  // Of the weight files; fp32 if they mix types, unless only vectors differ.
  std::set<std::string> wide_vectors;    // Those that are fp32 among 16-bit weights. They are held and saved so.
  StoredQuantization quantization = {};

  Rotary rotary;                        // No frequencies: none.
  std::optional<Rotary> window_rotary;  // Takes its place in layers that have a window.
  std::optional<Rotary> long_rotary;    // Takes its place in rows of more than `long_rotary_above` tokens.
  int64_t long_rotary_above = 0;
  std::optional<QueryGrowth> query_growth;  // A model has at most one of these three.
  int64_t position_limit = 0;               // If positive, no row may be longer.

  // For an image's tokens: those of the row and of the column. The rest turn by the position where the image starts.
  // In a tower: those of a patch's column. The rest turn by its row.
  std::vector<RotaryAxis> rotary_axes;

  double logit_cap = 0;    // c tanh(z / c); 0 is none.
  double logit_scale = 1;  // Before the cap.
  double embedding_scale = 1;
  double embedding_dropout = 0;

  // If set, what precedes this id in a row attends both ways, and each half of a head is rotated by its own position,
  // the first of which stops at `mask_ids` (by preference).
  std::optional<int64_t> prefix_end_id;
  std::vector<int64_t> mask_ids;

  std::optional<int64_t> padding_id;  // This embedding row gets no gradient from the look-up.

  TensorSpec embedding;                 // [vocabulary, hidden]
  std::optional<TensorSpec> head;       // Empty if tied to the embedding.
  std::optional<TensorSpec> positions;  // A learned [max_positions, hidden] table that is added to the embedding.
  bool has_output = true;               // Without an output layer `head` is empty, and nothing is tied.
  std::optional<ScoreHead> score;       // Only without one.
  std::vector<TensorSpec> final_norm;   // The weight first, then the bias if there is one.
  std::string layer_prefix;             // "model.layers."
  std::vector<BlockSpec> blocks;        // One for each layer.

  // transformers' language model holds its base model under `base_prefix`. The names above start with `stored_prefix`
  // in its place, which differs only after fit_to_weights.
  std::string base_prefix;  // "model."
  std::string stored_prefix;
  std::string head_module = "lm_head";  // In transformers' language model, whether tied or not.
  std::string decoder_module;  // "language_model.", the end of `base_prefix`, in a model that reads images too.

  // Of a model that reads images too. The tower is among its tensors only in a job that `reads_images`.
  std::string wrapper_type;                // The model_type of the whole. Empty for a decoder alone.
  std::shared_ptr<const TowerSpec> tower;  // Both are empty if shardfit cannot compute it,
  std::optional<ImageFormat> images;
  std::string no_images;  // and this is then the whole message that says why.
  bool reads_images = false;
  bool is_tower = false;  // This spec is a tower's own stack of blocks.

  // What the names of tensors start with that the files may hold and training does not use. A saved model has them too.
  std::vector<std::string> unused_prefixes;

  std::string vocabulary_key = "vocab_size";  // Where config.json gives `vocabulary`.
  int64_t stored_vocabulary = 0;              // The rows in the weight files: fewer after grow_vocabulary.

  // Empty if the model can be trained. Otherwise the whole message that refuses it; it can still be planned.
  std::string cannot_train;

  const TowerSpec* used_tower() const { return reads_images ? tower.get() : nullptr; }
  int64_t rotary_tables() const { return window_rotary || long_rotary || query_growth ? 2 : 1; }

  std::string prefix_of_layer(int64_t layer) const;               // "model.layers.3."
  std::vector<TensorSpec> tensors_of_layer(int64_t layer) const;  // With their full names, sorted by role.
  std::vector<TensorSpec> all_tensors() const;  // Tower, embeddings, layers, norm, head. A tied matrix comes once.
  int64_t parameters() const;
  bool is_score(const std::string& tensor) const;
  bool shares_prompts() const;  // Whether two answers can follow one copy of their prompt in a row.

  // What transformers calls one of these tensors or modules in AutoModelForCausalLM, and in AutoModel.
  std::string name_in_language_model(const std::string& name) const;
  std::string name_in_base_model(const std::string& name) const;

  // What files whose base model lies under `prefix` call the tensor that the language model calls `name`.
  std::string name_under(const std::string& prefix, const std::string& name) const;
  void store_under(const std::string& prefix);  // Renames every tensor so, and sets `stored_prefix`.
};

// Throws UserError for a missing or broken file, an unknown model type, or sizes that make no sense.
ModelSpec read_model_spec(const Path& config_json);
ModelSpec read_model_spec(const ConfigFile& whole);

}  // namespace shardfit
