#include "arch/delta_net.h"

namespace shardfit {

void DeltaNetSpec::describe(const Describer& to) const {
  const int64_t channels = shape.channels();
  const int64_t values = shape.values_width();
  const int64_t heads = shape.value_heads;
  to.linear(kIn,
            {{module + ".in_proj_qkv", channels},
             {module + ".in_proj_z", values},
             {module + ".in_proj_b", heads},
             {module + ".in_proj_a", heads}},
            to.hidden(), /*bias=*/false);
  to.weight(kTaps, {module + ".conv1d.weight", {channels, 1, taps}, Role::kParameter});
  to.weight(kLogRates, {module + ".A_log", {heads}, Role::kParameter});
  to.weight(kBiases, {module + ".dt_bias", {heads}, Role::kParameter});
  to.norm(kNorm, module + ".norm", shape.value_dim, NormKind::kRms);
  to.linear(kOut, {{module + ".out_proj", to.hidden()}}, values, /*bias=*/false);

  // The backward turns both saved buffers into their gradients. Their names are attention's, so that a model with both
  // kinds has one place to recompute in.
  to.save(kProjected, {.name = "saved_qkv", .room = {projected_width()}, .label = "the DeltaNet's projection"});
  to.save(kRead, {.name = "saved_attention", .room = {values}, .label = "the delta rule"});
  to.scratch(kConvolved, {"unsaved_qkv", {channels}, Extent::kPass});
  to.scratch(kGated, {kBranchGradientBuffer, {values}});
  to.cache(
      kStates,
      {.name = "recurrent_states", .room = {.fixed = heads * shape.state_elements()}, .element = ElementKind::kFloat});
  to.cache(kHistory, {"convolution_history", {.fixed = (kConvolutionTaps - 1) * channels}});

  // A token reads the state by its key, writes to it, and reads it by its query. What the chunks add to that is no work
  // of the model's, and is counted as traffic: about half a state for each token and head.
  BlockDescription& whole = to.whole();
  const auto states = static_cast<double>(heads * shape.state_elements());
  whole.cost.per_token += 6 * states;
  whole.cost.streamed += static_cast<double>(12 * channels + 12 * values) + states / 2;
  whole.delta_rule = shape;
  whole.recurrent = true;
}

}  // namespace shardfit
