// What the kernels of ops/fused_experts_kernels.h and ops/fused_grouped_kernels.h are given, on the terms of
// ops/fused_arguments.h. The routing of one token is here too, since the CPU runs the same text.
#pragma once

#include "ops/fused_arguments.h"

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace shardfit::ops::fused {

// ---- A thread for each token

struct Router {
  float* scores;
  int* picks;
  Index tokens;
  int experts;
  int picked;  // By each token.
  int clusters;
  int open_clusters;
  float scale;
  bool sigmoid;
  bool normalize;

  // What a picked score is multiplied by, apart from `scale`.
  float inverse_sum(Index token) const {
    if (!normalize) return 1;
    float sum = 1e-20F;  // Sigmoids may all be 0.
    for (int j = 0; j < picked; ++j) sum += scores[token * experts + picks[token * picked + j]];
    return 1 / sum;
  }
};

// Gives the candidates from the best down, one on each call, without any memory for them.
struct Ranking {
  int index = -1;
  float key = 0;

  template <class KeyOf, class Counts>
  int next(int candidates, const KeyOf& key_of, const Counts& counts) {
    Ranking best;
    for (int i = 0; i < candidates; ++i) {
      if (!counts(i)) continue;
      float own = key_of(i);
      if (!(own <= 3e38F)) own = 3e38F;  // A NaN comes first, and so shows in the result.
      const bool is_left = index < 0 || own < key || (own == key && i > index);
      if (is_left && (best.index < 0 || own > best.key)) best = {i, own};
    }
    *this = best;
    return index;
  }
};

struct RouteTokens {
  static constexpr const char* kName = "RouteTokens";
  Router router;
  float* weights;
  const float* preference;  // May be null.

  // A bit for each cluster that picks may come from.
  template <class KeyOf>
  unsigned long long open_clusters(const KeyOf& key_of) const {
    if (router.open_clusters == router.clusters) return ~0ULL;
    const int size = router.experts / router.clusters;
    const auto any = [](int /*candidate*/) { return true; };
    const auto best_two = [&](int cluster) {
      Ranking members;
      float sum = 0;
      for (int j = 0; j < 2; ++j) {
        members.next(
            size, [&](int i) { return key_of(cluster * size + i); }, any);
        sum += members.key;
      }
      return sum;
    };
    unsigned long long open = 0;
    Ranking clusters;
    for (int j = 0; j < router.open_clusters; ++j) open |= 1ULL << clusters.next(router.clusters, best_two, any);
    return open;
  }

  // A softmax keeps the order of the logits but may round them together, so it comes after the choice.
  void route(Index token) const {
    float* scores = router.scores + token * router.experts;
    int* picks = router.picks + token * router.picked;
    for (int e = 0; router.sigmoid && e < router.experts; ++e) scores[e] = 1 / (1 + expf(-scores[e]));
    const auto key_of = [&](int e) { return preference != nullptr ? scores[e] + preference[e] : scores[e]; };
    const unsigned long long open = open_clusters(key_of);
    const int size = router.experts / router.clusters;
    const auto is_open = [&](int e) { return open == ~0ULL || ((open >> (e / size)) & 1) != 0; };
    Ranking ranking;
    for (int j = 0; j < router.picked; ++j) picks[j] = ranking.next(router.experts, key_of, is_open);
    if (!router.sigmoid) {
      float largest = scores[0];
      for (int e = 1; e < router.experts; ++e) largest = scores[e] > largest ? scores[e] : largest;
      float sum = 0;
      for (int e = 0; e < router.experts; ++e) sum += scores[e] = expf(scores[e] - largest);
      for (int e = 0; e < router.experts; ++e) scores[e] /= sum;
    }
    const float factor = router.scale * router.inverse_sum(token);
    for (int j = 0; j < router.picked; ++j) weights[token * router.picked + j] = scores[picks[j]] * factor;
  }
};

struct RouteTokensBackward {
  static constexpr const char* kName = "RouteTokensBackward";
  Router router;
  void* d_logits;
  const int* rows;
  const float* d_row_weights;
  const float* d_scores;  // May be null.

  // Calls write(expert, the gradient of its logit) for each expert, and then anew for each that is picked.
  template <class Write>
  void take_back(Index token, const Write& write) const {
    const float* scores = router.scores + token * router.experts;
    const int* picks = router.picks + token * router.picked;
    const auto d_weight = [&](int j) { return d_row_weights[rows[token * router.picked + j]]; };
    const auto d_shared = [&](int e) { return d_scores != nullptr ? d_scores[e] : 0; };
    const float inverse_sum = router.inverse_sum(token);
    float mean = 0;  // Of the weights' gradients, by their scores.
    for (int j = 0; j < router.picked; ++j) mean += d_weight(j) * scores[picks[j]] * inverse_sum;

    // What a softmax takes away from each score's gradient. Normalized weights leave none of it.
    float common = router.normalize ? 0 : mean * router.scale;
    for (int e = 0; d_scores != nullptr && e < router.experts; ++e) common += d_scores[e] * scores[e];
    const auto through = [&](int e, float d_score) {
      write(e, scores[e] * (router.sigmoid ? d_score * (1 - scores[e]) : d_score - common));
    };
    for (int e = 0; e < router.experts; ++e) through(e, d_shared(e));
    for (int j = 0; j < router.picked; ++j) {
      through(picks[j],
              d_shared(picks[j]) + (d_weight(j) - (router.normalize ? mean : 0)) * inverse_sum * router.scale);
    }
  }
};

// ---- A counting sort, with a thread for each expert and run of picks

constexpr int kPickRun = 256;

struct PickRuns {
  const int* picks;
  int* counts;  // [runs + 1, experts]: each run's picks, which SumPickRuns turns into those of the runs before it.
  Index count;  // Of the picks.
  Index runs;
  int experts;
};

struct CountPicks {
  static constexpr const char* kName = "CountPicks";
  PickRuns in;
};

struct SumPickRuns {
  static constexpr const char* kName = "SumPickRuns";
  PickRuns in;
};

struct PlacePicks {
  static constexpr const char* kName = "PlacePicks";
  PickRuns in;
  const float* weights;
  int* rows;
  int* tokens;
  int* starts;
  float* row_weights;
  int picked;
};

// ---- Sorted rows

struct CombinePicks {
  static constexpr const char* kName = "CombinePicks";
  void* y;
  const void* sorted;
  const int* rows;
  Index tokens;
  Index width;
  int picked;
};

struct GateShape {
  Index width;  // Of y.
  float sharpness;
  float limit;
  float up_offset;
  bool interleaved;
};

struct GatedRows {
  void* x;
  void* y;  // In the backward its gradient, at first.
  const float* row_weights;
  const int* starts;  // Null: all `rows`.
  Index rows;
  int experts;
  GateShape shape;

  Index first() const { return starts != nullptr ? starts[0] : 0; }
  Index end() const { return starts != nullptr ? starts[experts] : rows; }
};

struct ActivateExperts {
  static constexpr const char* kName = "ActivateExperts";
  GatedRows in;
};

struct ActivateExpertsBackward {
  static constexpr const char* kName = "ActivateExpertsBackward";
  GatedRows in;
  float* d_row_weights;
};

// ---- Attention sinks, with a thread for each token and head

struct SinkHeads {
  void* out;
  float* log_sums;
  const void* sinks;
  Index tokens;
  int heads;
  int head_dim;
};

struct AddSinks {
  static constexpr const char* kName = "AddSinks";
  SinkHeads in;
};

struct SinkTerms {
  static constexpr const char* kName = "SinkTerms";
  SinkHeads in;
  const void* d_out;
  float* terms;  // [heads, tokens]: what each token adds to the gradient of each sink.
};

// log(exp(log_sum) + exp(sink)), and NaN if either is.
inline float with_sink(float log_sum, float sink) {
  return (log_sum > sink ? log_sum : sink) + log1pf(expf(-fabsf(log_sum - sink)));
}

// ---- Grouped products, with a block for each tile of a result

constexpr int kProductTile = 128;  // Rows, and columns.

struct Grouped {
  void* out;
  const void* a;
  const void* b;
  const int* starts;
  int experts;
  int a_width;
  int columns;  // Of a result.
  float scale;
  bool add;
  bool wide;  // The result is fp32.
};

struct GroupedProduct {
  static constexpr const char* kName = "GroupedProduct";
  Grouped in;
  bool transposed;  // An expert's b is stored [columns, depth].
};

struct GroupedWeightGradient {
  static constexpr const char* kName = "GroupedWeightGradient";
  Grouped in;
};

}  // namespace shardfit::ops::fused
