// The shape of a decoder, from config.json alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

// What a tensor of a layer is for. Tensors of one role are adjacent in memory, in the order listed, and act as one:
// q, k and v form one matrix, and so do gate and up.
enum class Role {
  kQkv,
  kAttentionOut,
  kMlpIn,
  kMlpOut,
  kAttentionNorm,
  kMlpNorm,
  kQkvBias,
  kAttentionOutBias,
  kMlpInBias,
  kMlpOutBias,
  kOther,  // Only in families that cannot be trained yet.
};

struct TensorSpec {
  std::string name;  // As in the weight files.
  std::vector<int64_t> shape;
  Role role = Role::kOther;

  int64_t elements() const;
};

struct ModelSpec {
  std::string model_type;
  int64_t hidden = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t mlp = 0;  // The width that the last MLP matrix reads.
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  bool gated_mlp = true;
  double norm_epsilon = 0;
  std::vector<float> rotary_frequencies;  // [head_dim / 2], radians per position, scaling applied.
  double rotary_multiplier = 1;           // On cos and sin.
  std::optional<int64_t> padding_id;      // This embedding row gets no gradient from the look-up.

  TensorSpec embedding;                   // [vocabulary, hidden]
  std::optional<TensorSpec> head;         // Empty if tied to the embedding.
  std::vector<TensorSpec> final_norm;     // The weight first.
  std::string layer_prefix;               // "model.layers."
  std::vector<TensorSpec> layer_tensors;  // Of one layer, sorted by role, named without prefix and index.

  // Empty if the model can be trained. Otherwise the whole message that refuses it; it can still be planned.
  std::string cannot_train;

  int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
  int64_t attention_width() const { return heads * head_dim; }
  int64_t mlp_in_width() const { return gated_mlp ? 2 * mlp : mlp; }

  std::vector<TensorSpec> tensors_of_layer(int64_t layer) const;  // With their full names.
  std::vector<TensorSpec> all_tensors() const;  // Embedding, layers, final norm, head. A tied matrix comes once.
  int64_t parameters() const;
};

// Throws UserError for a missing or broken file, an unknown model type, or sizes that make no sense.
ModelSpec read_model_spec(const Path& config_json);

}  // namespace shardfit
