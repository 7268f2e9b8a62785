// One layer's tensors by what they are for: views into its groups.
#pragma once

#include <array>

#include "model/linear.h"

namespace shardfit {

struct LayerWeights {
  LayerWeights(const ModelContext& context, int64_t index, const UnitTensors& unit);

  std::array<Linear*, 4> linears() { return {&qkv, &attention_out, &mlp_in, &mlp_out}; }

  int64_t index;
  NormLayer attention_norm;
  Linear qkv;
  NormLayer query_norm;  // This and the three below exist in some families only.
  NormLayer key_norm;
  NormLayer attention_post_norm;
  NormLayer mlp_post_norm;
  Linear attention_out;
  NormLayer mlp_norm;
  Linear mlp_in;
  Linear mlp_out;
};

}  // namespace shardfit
