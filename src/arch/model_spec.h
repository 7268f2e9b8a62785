// The shape of a decoder, from config.json alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "base/functions.h"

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
  kAttentionNormBias,
  kMlpNormBias,
  kQueryNorm,  // [head_dim], before the rotation.
  kKeyNorm,
  kAttentionPostNorm,  // On a branch's output, before it joins the residual stream.
  kMlpPostNorm,
  kOther,  // Outside the layers.
};

// The rotation of q and k by position.
struct Rotary {
  std::vector<float> frequencies;  // Radians per position, scaling applied. Twice as many dimensions are rotated.
  double multiplier = 1;           // On cos and sin.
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
  NormKind norm = NormKind::kRms;
  Activation activation = Activation::kSilu;
  DType stored_dtype = DType::kFloat32;  // Of the weight files; fp32 if they mix types, unless only vectors differ.

  Rotary rotary;                        // No frequencies: none.
  std::optional<Rotary> window_rotary;  // Takes its place in layers that have a window.
  std::optional<Rotary> long_rotary;    // Takes its place in rows of more than `long_rotary_above` tokens.
  int64_t long_rotary_above = 0;
  bool rotary_pairs = false;   // Pairs element 2i with 2i + 1, not i with i + half.
  int64_t position_limit = 0;  // If positive, no row may be longer.

  std::vector<int64_t> windows;  // For each layer, how many keys a query sees, itself included; 0 is all. May be empty.
  double attention_scale = 0;    // 0: 1 / sqrt(head_dim).
  double score_cap = 0;          // c tanh(z / c); 0 is none.
  double logit_cap = 0;
  double embedding_scale = 1;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;  // On each branch's output.
  bool transposed = false;      // The layers' matrices are stored [in, out].

  // The first ChatGLM. What precedes `prefix_end_id` in a row attends both ways, and each half of a head is rotated by
  // its own position, the first of which stops at `mask_ids` (by preference).
  std::optional<int64_t> prefix_end_id;
  std::vector<int64_t> mask_ids;
  bool qkv_by_head = false;          // The fused matrix gives q, k and v of one head after another.
  double normed_residual_scale = 0;  // If positive, the residual is the normed input times this.

  std::optional<int64_t> padding_id;  // This embedding row gets no gradient from the look-up.

  TensorSpec embedding;                   // [vocabulary, hidden]
  std::optional<TensorSpec> head;         // Empty if tied to the embedding.
  std::optional<TensorSpec> positions;    // A learned [max_positions, hidden] table that is added to the embedding.
  bool has_output = true;                 // False for an embedding model: then `head` is empty, and nothing is tied.
  std::vector<TensorSpec> final_norm;     // The weight first, then the bias if there is one.
  std::string layer_prefix;               // "model.layers."
  std::vector<TensorSpec> layer_tensors;  // Of one layer, sorted by role, named without prefix and index.

  // transformers' language model holds its base model under `base_prefix`. The names above start with `stored_prefix`
  // in its place, which differs only after fit_to_weights.
  std::string base_prefix;  // "model."
  std::string stored_prefix;
  std::string head_module = "lm_head";  // In transformers' language model, whether tied or not.
  std::string decoder_module;  // "language_model.", the end of `base_prefix`, in a model that reads images too.

  // What the names of tensors start with that the files may hold and training does not use. A saved model has them too.
  std::vector<std::string> unused_prefixes;

  std::string vocabulary_key = "vocab_size";  // Where config.json gives `vocabulary`.
  int64_t stored_vocabulary = 0;              // The rows in the weight files: fewer after grow_vocabulary.

  // Empty if the model can be trained. Otherwise the whole message that refuses it; it can still be planned.
  std::string cannot_train;

  int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
  int64_t attention_width() const { return heads * head_dim; }
  int64_t mlp_in_width() const { return gated_mlp ? 2 * mlp : mlp; }

  std::vector<TensorSpec> tensors_of_layer(int64_t layer) const;  // With their full names.
  std::vector<TensorSpec> all_tensors() const;  // Embeddings, layers, final norm, head. A tied matrix comes once.
  int64_t parameters() const;

  // What transformers calls one of these tensors or modules in AutoModelForCausalLM, and in AutoModel.
  std::string name_in_language_model(const std::string& name) const;
  std::string name_in_base_model(const std::string& name) const;

  // What files whose base model lies under `prefix` call the tensor that the language model calls `name`.
  std::string name_under(const std::string& prefix, const std::string& name) const;
  void store_under(const std::string& prefix);  // Renames every tensor so, and sets `stored_prefix`.
};

// Throws UserError for a missing or broken file, an unknown model type, or sizes that make no sense.
ModelSpec read_model_spec(const Path& config_json);

}  // namespace shardfit
