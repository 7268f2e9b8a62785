// A vision tower: a stem that embeds patches, a stack of blocks like a decoder's, and mergers that make tokens of
// squares of patches. engine/model/tower.cc computes it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/config_file.h"
#include "arch/description.h"
#include "arch/model_spec.h"

namespace shardfit {

// The parts of a model that the peers freeze, and give learning rates, by name.
enum class ModelPart { kLanguage, kTower, kMerger, kDeepStack };

// out(gelu(in(token_norm(join(patch_norm(x)))))), or one bare matrix in place of the two layers. An empty name means
// none.
struct MergerSpec {
  int64_t source = 0;  // The block whose output it reads.
  std::string patch_norm;
  bool averages = false;  // A token is the mean of its patches. Otherwise they lie side by side.
  std::string token_norm;
  std::optional<NormKind> token_norm_kind;  // Empty: the blocks'.
  std::string in;
  std::string out;
  std::string matrix;  // A tensor [in, out].

  static constexpr NormId kPatchNorm{0}, kTokenNorm{1};
  static constexpr LinearId kIn{0}, kOut{1};
  static constexpr WeightId kMatrix{0};
};

// Names in it are transformers' in the base model, such as "visual.merger.ln_q". What it returns has them as stored.
struct TowerSpec {
  ImageFormat format;
  ModelSpec stack;     // Only its sizes, its blocks and its rotary.
  int64_t output = 0;  // The decoder's hidden size.

  std::string module;  // "visual."
  std::string merger_module;
  std::string deepstack_module;  // Empty: none.
  std::string blocks_module;

  std::string patch_layer;  // A convolution whose stride is its size, and so a matrix.
  bool patch_bias = false;
  std::string position_table;  // [side x side, hidden], resampled bilinearly to each image. Empty: none.
  int64_t position_side = 0;

  int64_t window = 0;  // Tokens on a side, of the squares that some blocks attend within. 0: none.
  // The first gives the embeddings of the images' tokens. Number j + 1 is added to those after decoder layer j.
  std::vector<MergerSpec> mergers;
  bool tokens_attend_both_ways = false;  // In the decoder, within an image.

  // What the files put before all names, and after `module`.
  std::string stored_root = "model.";
  std::string stored_inner;

  static constexpr WeightId kPatchMatrix{0}, kPatchBias{1}, kPositions{2};

  int64_t patches_per_token() const { return int64_t{format.merge} * format.merge; }
  int64_t patch_inputs() const { return format.patch_bytes() * format.frames; }
  int64_t joined_width(const MergerSpec& merger) const {
    return stack.hidden * (merger.averages ? 1 : patches_per_token());
  }

  std::vector<std::size_t> mergers_after(int64_t layer) const;

  BlockDescription describe_stem() const;
  BlockDescription describe_merger(const MergerSpec& merger) const;
  std::vector<TensorSpec> all_tensors() const;  // The stem's, the blocks' and the mergers'.

  void store_under(std::string root, std::string inner);
  std::string stored_name(const std::string& name) const;
  std::optional<std::string> own_name(const std::string& stored) const;  // The reverse. Empty for the decoder's.
  ModelPart part_of(const std::string& stored) const;
};

// Gives `spec`, which has its decoder, the tower of `config` and its format of images. If shardfit cannot compute the
// tower, sets `no_images` instead. `text` are the decoder's keys.
void read_tower(const ConfigFile& config, const ConfigFile& text, ModelSpec& spec);

}  // namespace shardfit
