// The loops over one token's activations or logits.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/kernels.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/row_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/activation_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE float mean_of(Floats sums, int64_t n) { return sum_of(sums) / static_cast<float>(n); }

template <class T>
struct Loops {
  static T* typed(void* data) { return static_cast<T*>(data); }
  static const T* typed(const void* data) { return static_cast<const T*>(data); }

  // The lanes past `count` stay 0.
  static HWY_INLINE Floats centred(const void* x, int64_t i, int64_t count, float mean) {
    const Floats value = hn::Sub(load(typed(x) + i, count), splat(mean));
    return count == kLanes ? value : hn::IfThenElseZero(hn::FirstN(FloatTag(), count), value);
  }

  static HWY_INLINE Floats gain(const RowNorm& norm, int64_t i, int64_t count) {
    return hn::Add(load(typed(norm.weight) + i, count), splat(norm.kind == NormKind::kRmsPlusOne ? 1 : 0));
  }

  static Moments moments_of(const void* x, int64_t n, const RowNorm& norm) {
    Floats sums = splat(0);
    if (norm.kind == NormKind::kLayer) {
      for_each_vector(
          n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY { sums = hn::Add(sums, load(typed(x) + i, count)); });
    }
    const float mean = mean_of(sums, n);
    Floats squares = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = centred(x, i, count, mean);
      squares = hn::MulAdd(value, value, squares);
    });
    return {mean, 1 / std::sqrt(mean_of(squares, n) + norm.epsilon)};
  }

  static void norm(void* y, const void* x, int64_t n, const RowNorm& settings) {
    const RowNorm norm = settings;  // A copy, which the stores cannot alias.
    const Moments moments = moments_of(x, n, norm);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats normed = hn::Mul(centred(x, i, count, moments.mean), splat(moments.scale));
      const Floats bias = norm.kind == NormKind::kLayer ? load(typed(norm.bias) + i, count) : splat(0);
      store(hn::MulAdd(normed, gain(norm, i, count), bias), typed(y) + i, count);
    });
  }

  // With c = x - mean, s = scale and u = d_y * gain, the gradient is s * (u - c * s^2 * mean(u * c)). A norm that
  // centres x also centres u.
  static Moments norm_backward(void* d_x, const void* d_y, const void* x, int64_t n, const RowNorm& settings) {
    const RowNorm norm = settings;
    const Moments moments = moments_of(x, n, norm);
    const auto upstream = [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      return hn::Mul(load(typed(d_y) + i, count), gain(norm, i, count));
    };
    Floats sums = splat(0);
    Floats products = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats u = upstream(i, count);
      sums = hn::Add(sums, u);
      products = hn::MulAdd(u, centred(x, i, count, moments.mean), products);
    });
    const Floats offset = splat(norm.kind == NormKind::kLayer ? mean_of(sums, n) : 0);
    const Floats along_x = splat(mean_of(products, n) * moments.scale * moments.scale);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats across_x =
          hn::NegMulAdd(centred(x, i, count, moments.mean), along_x, hn::Sub(upstream(i, count), offset));
      store(hn::MulAdd(across_x, splat(moments.scale), load(typed(d_x) + i, count)), typed(d_x) + i, count);
    });
    return moments;
  }

  static void add_normed_product(float* to, const void* d_y, const void* x, int64_t n, Moments moments) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats normed = hn::Mul(centred(x, i, count, moments.mean), splat(moments.scale));
      store(hn::MulAdd(load(typed(d_y) + i, count), normed, load(to + i, count)), to + i, count);
    });
  }

  static HWY_INLINE void turn(Floats& first, Floats& second, Floats cosine, Floats sine) {
    const Floats turned = hn::NegMulAdd(second, sine, hn::Mul(first, cosine));
    second = hn::MulAdd(first, sine, hn::Mul(second, cosine));
    first = turned;
  }

  static HWY_INLINE void turn_halves(T* x, int64_t half, int64_t count, Floats cosine, Floats sine) {
    Floats first = load(x, count);
    Floats second = load(x + half, count);
    turn(first, second, cosine, sine);
    store(first, x, count);
    store(second, x + half, count);
  }

  // `count` pairs fill up to two vectors.
  static HWY_INLINE void turn_adjacent(T* x, int64_t count, Floats cosine, Floats sine) {
    const int64_t front = std::min(2 * count, kLanes);
    const int64_t back = std::min(2 * count - front, kLanes);
    float pairs[2 * kLanes];
    store_whole(load(x, front), pairs);
    store_whole(load(x + front, back), pairs + kLanes);
    Floats first;
    Floats second;
    hn::LoadInterleaved2(FloatTag(), pairs, first, second);
    turn(first, second, cosine, sine);
    hn::StoreInterleaved2(first, second, FloatTag(), pairs);
    store(load_whole(pairs), x, front);
    store(load_whole(pairs + kLanes), x + front, back);
  }

  static void rotary(void* x, const float* angles, const RowRotation& rotation) {
    const RowRotation r = rotation;
    for_each_vector(r.half, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats cosine = load(angles + i, count);
      const Floats sine = hn::Mul(load(angles + r.half + i, count), splat(r.direction));
      for (int64_t head = 0; head < r.heads; ++head) {
        if (r.adjacent) {
          turn_adjacent(typed(x) + head * r.head_dim + 2 * i, count, cosine, sine);
        } else {
          turn_halves(typed(x) + head * r.head_dim + i, r.half, count, cosine, sine);
        }
      }
    });
  }

  static void activate(void* y, const void* x, int64_t n, Activation f, bool gated) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats up = gated ? load(typed(x) + n + i, count) : splat(1);
      store(hn::Mul(activated(load(typed(x) + i, count), f).value, up), typed(y) + i, count);
    });
  }

  static void activate_backward(void* x, void* d_y, int64_t n, Activation f, bool gated) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Activated gate = activated(load(typed(x) + i, count), f);
      const Floats up = gated ? load(typed(x) + n + i, count) : splat(1);
      const Floats upstream = load(typed(d_y) + i, count);
      store(hn::Mul(hn::Mul(upstream, up), gate.slope), typed(x) + i, count);
      if (gated) store(hn::Mul(upstream, gate.value), typed(x) + n + i, count);
      store(hn::Mul(gate.value, up), typed(d_y) + i, count);
    });
  }

  static void dropout(void* to, const void* from, int64_t n, int32_t seed, DropRule rule, bool add) {
    const Ints lanes = hn::Iota(IntTag(), 0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats factors = dropout_factors(splat_int(seed), hn::Add(lanes, splat_int(i)), rule);
      const Floats before = add ? load(typed(to) + i, count) : splat(0);
      store(hn::MulAdd(load(typed(from) + i, count), factors, before), typed(to) + i, count);
    });
  }

  static void soft_cap(void* x, int64_t n, float cap) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(capped(load(typed(x) + i, count), cap), typed(x) + i, count);
    });
  }

  // The maximum may miss a NaN; the sum does not. A logit of +inf gives inf - inf, which is NaN too.
  static float fold_log_sum(float log_sum, const void* logits, int64_t n) {
    const auto logit = [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = load(typed(logits) + i, count);
      if (count == kLanes) return value;
      return hn::IfThenElse(hn::FirstN(FloatTag(), count), value, splat(-std::numeric_limits<float>::infinity()));
    };
    Floats largest = splat(std::max(log_sum, std::numeric_limits<float>::lowest()));
    for_each_vector(
        n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY { largest = hn::Max(largest, logit(i, count)); });
    const float shift = hn::GetLane(hn::MaxOfLanes(FloatTag(), largest));
    // An fp32 sum that has reached 1 drops every term below 6e-8, and a whole vocabulary of those would show.
    constexpr int64_t kBlock = 64 * kLanes;
    double sum = std::exp(static_cast<double>(log_sum) - shift);
    for (int64_t first = 0; first < n; first += kBlock) {
      Floats block = splat(0);
      for_each_vector(std::min(kBlock, n - first), [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        block = hn::Add(block, exp_or_zero(hn::Sub(logit(first + i, count), splat(shift))));
      });
      sum += sum_of(block);
    }
    return static_cast<float>(shift + std::log(sum));
  }

  static Survey survey(const void* logits, int64_t n) {
    const Floats nothing = splat(-std::numeric_limits<float>::infinity());
    Floats largest = nothing;
    Floats total = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = load(typed(logits) + i, count);
      const auto present = hn::FirstN(FloatTag(), count);
      largest = hn::Max(largest, count == kLanes ? value : hn::IfThenElse(present, value, nothing));
      total = hn::Add(total, count == kLanes ? value : hn::IfThenElseZero(present, value));
    });
    return {hn::GetLane(hn::MaxOfLanes(FloatTag(), largest)), static_cast<float>(sum_of(total))};
  }

  static void cross_entropy_backward(void* logits, int64_t n, float log_sum, int64_t label, float scale, float cap) {
    const auto factor = [&](Floats logit) SHARDFIT_VECTOR_BODY {
      return cap > 0 ? hn::Mul(cap_slope(logit, cap), splat(scale)) : splat(scale);
    };
    const bool has_label = label >= 0 && label < n;
    const float picked = has_label ? hn::GetLane(load(typed(logits) + label, 1)) : 0;
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats logit = load(typed(logits) + i, count);
      store(hn::Mul(exp_or_zero(hn::Sub(logit, splat(log_sum))), factor(logit)), typed(logits) + i, count);
    });
    if (!has_label) return;
    const float error = std::expm1(picked - log_sum);
    store(hn::Mul(splat(error), factor(splat(picked))), typed(logits) + label, 1);
  }
};

RowKernels row_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using L = Loops<decltype(element)>;
    return RowKernels{L::norm,
                      L::norm_backward,
                      L::add_normed_product,
                      L::rotary,
                      L::activate,
                      L::activate_backward,
                      L::dropout,
                      L::soft_cap,
                      L::fold_log_sum,
                      L::survey,
                      L::cross_entropy_backward};
  });
}

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(row_table);

RowKernels row_kernels(DType type) { return HWY_DYNAMIC_DISPATCH(row_table)(type); }

}  // namespace shardfit::ops::kernels
#endif
