// A mixture of experts as a feed-forward: a router picks k of E gated MLPs for each token, and weighs their outputs.
// A shared expert, if there is one, sees every token. engine/model/experts.cc computes it.
//
// The router and the shared expert are in a block's first part. Each further part is a group of experts, so that no
// buffer has the size of the whole layer.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "arch/description.h"
#include "arch/model_spec.h"
#include "base/routing.h"

namespace shardfit {

constexpr int64_t kMaxExperts = int64_t{1} << 17;  // Of all layers together.

// What transformers calls the feed-forward, whatever the files do.
constexpr const char* kExpertsModule = "mlp";
constexpr const char* kOldExpertsModule = "block_sparse_moe";  // In Mixtral's.

struct ExpertsSpec {
  int64_t layer = 0;
  int64_t count = 0;
  int64_t width = 0;  // Of an expert's activation.
  RouterRule rule;
  ExpertGate gate;
  double own_router_loss = 0;  // The weight that config.json gives the auxiliary loss, if it switches that on.

  // How the files have it. Names are within `module`. fit_to_weights() finds the layout.
  std::string module = kExpertsModule;
  std::string router = "gate";
  bool fused = false;  // Two tensors [E, out, in] hold all experts. Otherwise each has three:
  std::array<std::string, 3> split_names = {"gate_proj", "up_proj", "down_proj"};
  bool transposed = false;             // Fused as [E, in, out].
  bool lies_either_way = false;        // Only the shapes in the files tell.
  bool bias = false;                   // In the router and in the experts.
  bool peft_knows_split_names = true;  // As LoRA targets, and then they mean the fused tensors.

  std::string shared;  // Empty: none.
  int64_t shared_width = 0;
  std::string shared_gate;  // A linear layer of one output, whose sigmoid weighs the shared expert. Empty: none.

  // The router's buffer that is added to the scores for the choice alone. It is never trained, and bf16 would round it
  // too coarsely, so it is no part of any group: fit_to_weights() reads it into `preferences`.
  std::string preference;
  std::vector<float> preferences;

  static constexpr LinearId kRouter{0}, kSharedIn{1}, kSharedOut{2}, kSharedGate{3};
  static constexpr WeightId kIn{0}, kOut{1}, kInBias{2}, kOutBias{3};
  static constexpr BufferId kInput{0}, kScores{1}, kPicks{2}, kRows{3}, kTokens{4}, kStarts{5}, kRowWeights{6},
      kPickWeights{7}, kSorted{8}, kProjected{9}, kActivated{10}, kSortedGradient{11}, kRowWeightGradient{12},
      kLogitGradient{13}, kBiasInput{14}, kPreferences{15}, kSharedProjected{16}, kSharedActivated{17},
      kSharedWeight{18}, kSharedWeightGradient{19};
  static constexpr const char* kPreferenceBuffer = "router_preferences";  // [layers, E]

  int64_t group_size(int64_t hidden) const;  // The experts of each part but perhaps the last.

  // kIn, which has gate and up, or kOut: as one tensor that an adapter is named after, and as the files have it.
  TensorSpec whole_stack(WeightId id, int64_t hidden) const;
  std::vector<TensorSpec> stored_stack(WeightId id, int64_t hidden) const;

  void describe(const Describer& to) const;
};

// One kind of matrix of all of a layer's experts, with full names.
struct Stack {
  const ExpertsSpec& experts;
  WeightId id;
  TensorSpec whole;                // "model.layers.0.mlp.experts.gate_up_proj.weight", which no file has.
  std::vector<TensorSpec> stored;  // End to end, they are `whole`.
};

std::string with_new_experts_module(std::string name);  // As transformers renames on loading.

std::vector<Stack> stacks_of(const ModelSpec& spec);  // Layer by layer. They refer to `spec`.

}  // namespace shardfit
