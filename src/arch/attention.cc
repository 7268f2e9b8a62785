#include "arch/attention.h"

namespace shardfit {

void AttentionSpec::describe(const Describer& to) const {
  using Modules = std::vector<Describer::Module>;
  to.linear(
      kQkv,
      qkv.size() == 1
          ? Modules{{qkv[0], qkv_width()}}
          : Modules{{qkv.at(0), query_width() + gate_width()}, {qkv.at(1), key_width()}, {qkv.at(2), key_width()}},
      to.hidden(), qkv_bias);
  to.linear(kOut, {{out, to.hidden()}}, query_width(), out_bias);

  // The backward turns kHeads, which are rotated, into their gradient.
  to.save(kHeads, {.name = "saved_qkv", .room = {qkv_width()}, .label = "the query, key and value projection"});
  to.save(kAttended, {.name = "saved_attention", .room = {query_width()}, .label = "the attention"});
  to.save(kLogSums, {.name = "saved_log_sums", .room = {heads}, .element = ElementKind::kFloat});
  to.scratch(kAttendedGradient, {kBranchGradientBuffer, {query_width()}, Extent::kPass});
  if (qkv_by_head) to.scratch(kByHead, {"qkv_by_head", {qkv_width()}});
  if (gated) {
    to.scratch(kByHead, {"unsaved_qkv", {qkv_width() + gate_width()}});
    to.save(kGates, {"saved_gates", {gate_width()}});
  }
  if (has_norms()) {
    to.norm(kQueryNorm, query_norm, norms_span_heads ? query_width() : head_dim);
    to.norm(kKeyNorm, key_norm, norms_span_heads ? key_width() : head_dim);
    to.save(kRawQk, {"saved_raw_qk", {query_width() + key_width()}});
    if (!fuses_norms()) to.scratch(kNormScratch, {"qk_normed", {2 * query_width()}});
  }
  if (!sinks.empty()) to.weight(kSinks, {sinks, {heads}, Role::kParameter});
  if (!both_ways) to.cache(kKeysAndValues, {"key_value_cache", {2 * key_width()}});

  BlockDescription& whole = to.whole();
  const double per_pair = (both_ways ? 4.0 : 2.0) * static_cast<double>(query_width());
  whole.cost.per_token += per_pair * static_cast<double>(square);
  if (square == 0) whole.cost.per_token_pair += per_pair;
  whole.cost.window = window;
  whole.cost.streamed += 4.0 * static_cast<double>(qkv_width() + (gated ? qkv_width() + 4 * gate_width() : 0));
  whole.attention = {.heads = heads,
                     .kv_heads = kv_heads,
                     .head_dim = head_dim,
                     .unusual = score_cap > 0 || prefix || dropout > 0,
                     .window = window};
  whole.has_dropout |= dropout > 0;
}

}  // namespace shardfit
