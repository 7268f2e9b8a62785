// Which ops a check covers, and in which of their variants: all, or those of one job. A job must not end over a fault
// in what it never runs.
#pragma once

#include <optional>
#include <vector>

#include "base/functions.h"
#include "platform/platform.h"

namespace shardfit {

struct AttentionVariant {
  bool window = false;
  bool score_cap = false;
  bool dropout = false;
  bool prefix = false;
  bool spans = false;
  int64_t tower_head_dim = 0;  // If positive: both ways, with heads of this size.

  friend bool operator==(const AttentionVariant&, const AttentionVariant&) = default;
};

struct Variants {
  // Whether the ops of that kind run at all.
  bool backward = true;  // And the update.
  bool cast_update = true;
  bool loss = true;  // Cross-entropy.
  bool bias = true;
  bool bias_backward = true;
  bool rotary = true;
  bool head_norms = true;  // With the rotation.
  bool head_norms_backward = true;
  bool dropout = true;
  bool soft_cap = true;

  std::vector<NormKind> norms;
  std::vector<Activation> activations;
  std::vector<bool> gates;
  std::vector<bool> rotary_pairs;
  std::vector<double> logit_caps;  // 0 is none.
  std::vector<at::ScalarType> gradients;
  std::vector<AttentionVariant> attentions;
  std::optional<int64_t> head_dim;  // Empty: it varies with the size of the case, so that each kernel is reached.
  bool grouped_queries = true;
};

Variants all_variants(DType compute);
Variants variants_of(const OpUse& job);

}  // namespace shardfit
