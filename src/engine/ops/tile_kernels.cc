// The loops over fp32 tiles, from which attention and thin matrix products are built.
#include <algorithm>
#include <limits>

#include "ops/kernels.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tile_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

static_assert(kWidestVector % kLanes == 0 && kStrip % kLanes == 0);

constexpr int64_t kRowsAhead = 8;  // The processor's own prefetcher does not follow short rows that lie far apart.

template <class T>
void widen(Rows<float> to, Rows<const void> from, int64_t rows, int64_t n, float factor) {
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = static_cast<const T*>(from.data) + row * from.stride;
    const T* later = source + std::min(kRowsAhead, rows - 1 - row) * from.stride;
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      __builtin_prefetch(later + i);
      store_whole(hn::Mul(load(source + i, count), splat(factor)), to.data + row * to.stride + i);
    });
  }
}

template <class T>
void narrow(Rows<void> to, Rows<const float> from, int64_t rows, int64_t n, float factor) {
  for (int64_t row = 0; row < rows; ++row) {
    T* target = static_cast<T*>(to.data) + row * to.stride;
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(hn::Mul(load_whole(from.data + row * from.stride + i), splat(factor)), target + i, count);
    });
  }
}

// Squares of 4 x 4 in registers, and the edges one by one.
void transpose(Rows<float> to, Rows<const float> from, int64_t rows, int64_t n) {
  int64_t row = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::FixedTag<float, 4> four;
  for (; row + 4 <= rows && n % 4 == 0; row += 4) {
    for (int64_t i = 0; i < n; i += 4) {
      const float* source = from.data + row * from.stride + i;
      const auto a = hn::LoadU(four, source), b = hn::LoadU(four, source + from.stride);
      const auto c = hn::LoadU(four, source + 2 * from.stride), d = hn::LoadU(four, source + 3 * from.stride);
      const auto ac_low = hn::InterleaveLower(four, a, c), ac_high = hn::InterleaveUpper(four, a, c);
      const auto bd_low = hn::InterleaveLower(four, b, d), bd_high = hn::InterleaveUpper(four, b, d);
      float* target = to.data + i * to.stride + row;
      hn::StoreU(hn::InterleaveLower(four, ac_low, bd_low), four, target);
      hn::StoreU(hn::InterleaveUpper(four, ac_low, bd_low), four, target + to.stride);
      hn::StoreU(hn::InterleaveLower(four, ac_high, bd_high), four, target + 2 * to.stride);
      hn::StoreU(hn::InterleaveUpper(four, ac_high, bd_high), four, target + 3 * to.stride);
    }
  }
#endif
  for (; row < rows; ++row) {
    for (int64_t i = 0; i < n; ++i) to.data[i * to.stride + row] = from.data[row * from.stride + i];
  }
}

// kRows x kVectors of the result, summed in registers. 6 x 2 sums and their operands take 15 of AVX2's 16.
template <int kRows, int kVectors>
HWY_INLINE void multiply_in_registers(Rows<float> c, Strided a, Rows<const float> b, int64_t k, bool add) {
  Floats sums[kRows][kVectors];
  SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] = splat(0);
  }
  for (; k > 0; --k, a.data += a.column_stride, b.data += b.stride) {
    Floats right[kVectors];
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) right[j] = load_whole(b.data + j * kLanes);
    SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
      const Floats left = splat(a.data[i * a.row_stride]);
      SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(left, right[j], sums[i][j]);
    }
  }
  SHARDFIT_UNROLLED for (int i = 0; i < kRows; ++i) {
    SHARDFIT_UNROLLED for (int j = 0; j < kVectors; ++j) {
      float* to = c.data + i * c.stride + j * kLanes;
      store_whole(add ? hn::Add(sums[i][j], load_whole(to)) : sums[i][j], to);
    }
  }
}

template <int kRows>
HWY_NOINLINE void multiply_rows(const Rows<float>& c, const Strided& a, const Rows<const float>& b, int64_t k,
                                int64_t n, bool add) {
  int64_t i = 0;
  if constexpr (HWY_TARGET == HWY_AVX3) {  // It has twice the registers.
    for (; i + 3 * kLanes < n; i += 4 * kLanes) {
      multiply_in_registers<kRows, 4>({c.data + i, c.stride}, a, {b.data + i, b.stride}, k, add);
    }
  }
  for (; i + kLanes < n; i += 2 * kLanes) {
    multiply_in_registers<kRows, 2>({c.data + i, c.stride}, a, {b.data + i, b.stride}, k, add);
  }
  if (i < n) multiply_in_registers<kRows, 1>({c.data + i, c.stride}, a, {b.data + i, b.stride}, k, add);
}

void multiply(Rows<float> c, Strided a, Rows<const float> b, int64_t m, int64_t k, int64_t n, bool add) {
  while (m > 0) {
    // Fewer than four rows wait for their own sums, so eight go as four and four.
    const int64_t rows = m >= 6 && m != 8 ? 6 : m >= 4 ? 4 : m >= 2 ? 2 : 1;
    if (rows == 6) multiply_rows<6>(c, a, b, k, n, add);
    if (rows == 4) multiply_rows<4>(c, a, b, k, n, add);
    if (rows == 2) multiply_rows<2>(c, a, b, k, n, add);
    if (rows == 1) multiply_rows<1>(c, a, b, k, n, add);
    c.data += rows * c.stride;
    a.data += rows * a.row_stride;
    m -= rows;
  }
}

void scale_rows(Rows<float> x, const float* factors, int64_t rows, int64_t n) {
  for (int64_t row = 0; row < rows; ++row, x.data += x.stride) {
    const Floats factor = splat(factors[row]);
    for (int64_t i = 0; i < n; i += kLanes) store_whole(hn::Mul(load_whole(x.data + i), factor), x.data + i);
  }
}

float dot(const float* a, const float* b, int64_t n) {
  Floats sums = splat(0);
  for (int64_t i = 0; i < n; i += kLanes) sums = hn::MulAdd(load_whole(a + i), load_whole(b + i), sums);
  return sum_of(sums);
}

// The score, or -inf for the queries that do not see the key.
HWY_INLINE Floats masked(Floats score, Ints positions, Ints last_keys, int64_t key, const ScoreRule& rule) {
  if (key < rule.prefix) return score;
  const Ints distance = hn::Sub(positions, splat_int(key));
  const auto seen = hn::And(hn::Gt(last_keys, splat_int(key - 1)), hn::Lt(distance, splat_int(rule.window)));
  return hn::IfThenElse(hn::RebindMask(FloatTag(), seen), score, splat(-std::numeric_limits<float>::infinity()));
}

// The maximum may miss a NaN; the sum does not. A score of +inf gives inf - inf, which is NaN too.
void fold_scores(float* scores, QueryStrip& strip, int64_t first_key, int64_t keys, const ScoreRule& score_rule) {
  const ScoreRule rule = score_rule;  // A copy, which the stores cannot alias.
  for (int64_t lane = 0; lane < kStrip; lane += kLanes) {
    const Ints positions = hn::LoadU(IntTag(), &strip.positions[lane]);
    const Ints last_keys = hn::LoadU(IntTag(), &strip.last_keys[lane]);
    const Ints seeds = hn::LoadU(IntTag(), &strip.seeds[lane]);
    const Floats before = load_whole(&strip.largest[lane]);
    Floats largest = before;
    for (int64_t i = 0; i < keys; ++i) {
      float* at = scores + i * kStrip + lane;
      const Floats raw = load_whole(at);
      const Floats score =
          masked(rule.cap > 0 ? capped(raw, rule.cap) : raw, positions, last_keys, first_key + i, rule);
      largest = hn::Max(largest, score);
      store_whole(score, at);
    }
    Floats sums = splat(0);
    for (int64_t i = 0; i < keys; ++i) {
      float* at = scores + i * kStrip + lane;
      const Floats weight = exp_or_zero(hn::Sub(load_whole(at), largest));
      sums = hn::Add(sums, weight);
      store_whole(rule.drops ? hn::Mul(weight, dropout_factors(seeds, splat_int(first_key + i), rule.drop)) : weight,
                  at);
    }
    const Floats shrinkage = exp_or_zero(hn::Sub(before, largest));
    store_whole(largest, &strip.largest[lane]);
    store_whole(shrinkage, &strip.shrinkage[lane]);
    store_whole(hn::MulAdd(load_whole(&strip.sums[lane]), shrinkage, sums), &strip.sums[lane]);
  }
}

void scores_backward(float* scores, float* gradients, const QueryStrip& strip, int64_t first_key, int64_t keys,
                     const ScoreRule& score_rule) {
  const ScoreRule rule = score_rule;
  for (int64_t lane = 0; lane < kStrip; lane += kLanes) {
    const Ints positions = hn::LoadU(IntTag(), &strip.positions[lane]);
    const Ints last_keys = hn::LoadU(IntTag(), &strip.last_keys[lane]);
    const Ints seeds = hn::LoadU(IntTag(), &strip.seeds[lane]);
    const Floats log_sums = load_whole(&strip.log_sums[lane]);
    const Floats mean_d_weights = load_whole(&strip.mean_d_weights[lane]);
    for (int64_t i = 0; i < keys; ++i) {
      const int64_t at = i * kStrip + lane;
      const Floats raw = load_whole(scores + at);
      const Floats score = rule.cap > 0 ? capped(raw, rule.cap) : raw;
      const Floats probability =
          exp_or_zero(hn::Sub(masked(score, positions, last_keys, first_key + i, rule), log_sums));
      const Floats kept = rule.drops ? dropout_factors(seeds, splat_int(first_key + i), rule.drop) : splat(1);
      const Floats d_score = hn::Mul(probability, hn::MulSub(load_whole(gradients + at), kept, mean_d_weights));
      store_whole(hn::Mul(probability, kept), scores + at);
      store_whole(rule.cap > 0 ? hn::Mul(d_score, cap_slope(score, rule.cap)) : d_score, gradients + at);
    }
  }
}

TileKernels tile_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using T = decltype(element);
    return TileKernels{widen<T>, narrow<T>, transpose, multiply, scale_rows, dot, fold_scores, scores_backward};
  });
}

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(tile_table);

TileKernels tile_kernels(DType type) { return HWY_DYNAMIC_DISPATCH(tile_table)(type); }

}  // namespace shardfit::ops::kernels
#endif
