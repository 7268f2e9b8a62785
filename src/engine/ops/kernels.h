// The CPU's SIMD loops, on raw pointers. Each works on one row or one run of n elements, on the calling thread.
// A void* points at elements of the type that the table was asked for. Nothing needs alignment or padding.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/functions.h"
#include "ops/dropout_noise.h"
#include "ops/fused_arguments.h"

namespace shardfit::ops::kernels {

struct RowNorm {
  NormKind kind;
  float epsilon;
  const void* weight;
  const void* bias;  // Read for kLayer only.
};

// A normed element is (x - mean) * scale.
struct Moments {
  float mean;
  float scale;
};

struct RowRotation {
  int64_t heads;
  int64_t head_dim;
  int64_t half;  // The number of pairs in a head.
  bool adjacent;
  float direction;  // 1 or -1.
};

struct Survey {
  float largest;  // -inf of nothing.
  float total;
};

struct RowKernels {
  void (*norm)(void* y, const void* x, int64_t n, const RowNorm& norm);
  Moments (*norm_backward)(void* d_x, const void* d_y, const void* x, int64_t n, const RowNorm& norm);  // Adds to d_x.
  // to += d_y * the normed x
  void (*add_normed_product)(float* to, const void* d_y, const void* x, int64_t n, Moments moments);
  // x is the first head's first rotated element, and `angles` the position's row of the table.
  void (*rotary)(void* x, const float* angles, const RowRotation& rotation);
  // x has 2n elements if gated.
  void (*activate)(void* y, const void* x, int64_t n, Activation f, bool gated);
  void (*activate_backward)(void* x, void* d_y, int64_t n, Activation f, bool gated);
  void (*dropout)(void* to, const void* from, int64_t n, int32_t seed, DropRule rule, bool add);
  void (*soft_cap)(void* x, int64_t n, float cap);
  // log(exp(log_sum) + sum(exp(logits)))
  float (*fold_log_sum)(float log_sum, const void* logits, int64_t n);
  Survey (*survey)(const void* logits, int64_t n);
  // `label` counts from the first of these logits, and may lie outside them.
  void (*cross_entropy_backward)(void* logits, int64_t n, float log_sum, int64_t label, float scale, float cap);
};

using fused::AdamFactors;

struct FlatKernels {
  double (*sum_squares)(const void* x, int64_t n);
  void (*adamw)(float* weights, float* first_moment, float* second_moment, const void* gradient, int64_t n,
                const AdamFactors& factors);
  // bf16 += from, rounded with the noise of `counter` onwards (ops/rounding_noise.h).
  void (*add_stochastically)(void* bf16, const void* from, int64_t n, std::uint32_t counter);
};

struct PairKernels {
  void (*convert)(void* to, const void* from, int64_t n);
  void (*add)(void* to, const void* from, int64_t n);
};

// ---- Tiles: fp32 blocks that stay in the cache. Unlike the above, their rows need room for whole vectors.

constexpr int64_t kWidestVector = 16;

template <class Element>
struct Rows {
  Element* data;
  int64_t stride;  // Elements from row to row.
};

struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// Attention takes this many queries at a time, one in each lane, so that a softmax needs no sum across lanes.
constexpr int64_t kStrip = 32;

struct QueryStrip {
  std::array<int32_t, kStrip> positions;  // In the row.
  std::array<int32_t, kStrip> last_keys;  // That each sees.
  std::array<int32_t, kStrip> seeds;      // For dropout.
  // The forward's state: the largest score so far, the sum of exp(score - largest), and by what the last keys scaled
  // down all before them.
  std::array<float, kStrip> largest;
  std::array<float, kStrip> sums;
  std::array<float, kStrip> shrinkage;
  // What the backward is given.
  std::array<float, kStrip> log_sums;
  std::array<float, kStrip> mean_d_weights;  // out . d_out
};

struct ScoreRule {
  int32_t window;  // At least 1.
  int32_t prefix;
  float cap;  // 0: none.
  bool drops;
  DropRule drop;
};

struct TileKernels {
  // From and to a matrix of the table's type. widen() multiplies by `factor`, and pads with zeros.
  void (*widen)(Rows<float> to, Rows<const void> from, int64_t rows, int64_t n, float factor);
  void (*narrow)(Rows<void> to, Rows<const float> from, int64_t rows, int64_t n, float factor);
  // to[n,rows] = from[rows,n] transposed. It touches no padding.
  void (*transpose)(Rows<float> to, Rows<const float> from, int64_t rows, int64_t n);
  // c[m,n] = a[m,k] b[k,n], or +=.
  void (*multiply)(Rows<float> c, Strided a, Rows<const float> b, int64_t m, int64_t k, int64_t n, bool add);
  void (*scale_rows)(Rows<float> x, const float* factors, int64_t rows, int64_t n);
  float (*dot)(const float* a, const float* b, int64_t n);  // Both are padded with zeros.
  // scores[keys,kStrip] become the weights of the values, relative to the strip's new `largest`.
  void (*fold_scores)(float* scores, QueryStrip& strip, int64_t first_key, int64_t keys, const ScoreRule& rule);
  // The scores become the weights of the values, and the weights' gradients those of the scores.
  void (*scores_backward)(float* scores, float* gradients, const QueryStrip& strip, int64_t first_key, int64_t keys,
                          const ScoreRule& rule);
};

// The loops for the best instruction set of this processor.
RowKernels row_kernels(DType type);
FlatKernels flat_kernels(DType type);
PairKernels pair_kernels(DType to, DType from);
TileKernels tile_kernels(DType type);

std::string_view instruction_set();                // The one in use, such as "AVX2".
std::vector<std::string_view> instruction_sets();  // All that this processor and this build share, best first.
void use_instruction_set(std::string_view name);   // For tests. No op may be running.

}  // namespace shardfit::ops::kernels
