// Attention as a mixer:  out(attention(rotate(q), rotate(k), v)).  engine/model/attention.cc computes it.
#pragma once

#include <string>
#include <vector>

#include "arch/description.h"

namespace shardfit {

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  std::vector<std::string> qkv;  // Three modules, or one that gives q, k and v.
  std::string out;
  bool qkv_bias = false;
  bool out_bias = false;
  bool qkv_by_head = false;  // The one module gives q, k and v of one head after another.
  bool gated = false;  // The query's module gives each head a gate too, whose sigmoid multiplies the head's output.

  std::string query_norm;  // Before the rotation. Both or neither.
  std::string key_norm;
  bool norms_span_heads = false;  // Each is over all heads together, and not over each.

  int64_t rotated = 0;        // Dimensions of each head, by ModelSpec's rotary. 0: none.
  bool rotary_pairs = false;  // Pairs element 2i with 2i + 1, not i with i + half.

  int64_t window = 0;    // How many keys a query sees, itself included; 0 is all.
  bool prefix = false;   // The start of a row attends both ways: see ModelSpec::prefix_end_id.
  double scale = 0;      // 0: 1 / sqrt(head_dim).
  double score_cap = 0;  // c tanh(z / c); 0 is none.
  double dropout = 0;
  std::string sinks;  // A tensor of one more logit for each head. Empty: none.

  bool both_ways = false;  // In a vision tower: a patch sees all of its image,
  int64_t square = 0;      // or if this is positive, of its square window, which has at most so many.

  static constexpr LinearId kQkv{0}, kOut{1};
  static constexpr WeightId kSinks{0};
  static constexpr NormId kQueryNorm{0}, kKeyNorm{1};
  static constexpr BufferId kHeads{0}, kAttended{1}, kLogSums{2}, kRawQk{3}, kAttendedGradient{4}, kByHead{5},
      kNormScratch{6}, kKeysAndValues{7}, kGates{8};

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return kv_heads * head_dim; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
  int64_t gate_width() const { return gated ? query_width() : 0; }
  bool has_norms() const { return !query_norm.empty(); }
  // Whether one op does the norms and the rotation.
  bool fuses_norms() const {
    return has_norms() && !norms_span_heads && rotated > 0 && head_dim % 2 == 0 && !rotary_pairs;
  }

  void describe(const Describer& to) const;
};

}  // namespace shardfit
