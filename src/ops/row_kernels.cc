// The loops over one token's activations or logits.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/kernels.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/row_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE float inverse_rms(Floats squares, int64_t n, float epsilon) {
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(n) + epsilon);
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_or_zero(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

template <class T>
struct Loops {
  static T* typed(void* data) { return static_cast<T*>(data); }
  static const T* typed(const void* data) { return static_cast<const T*>(data); }

  static void rms_norm(void* y, const void* x, const void* weight, int64_t n, float epsilon) {
    Floats squares = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = load(typed(x) + i, count);
      squares = hn::MulAdd(value, value, squares);
    });
    const Floats scale = splat(inverse_rms(squares, n, epsilon));
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(hn::Mul(hn::Mul(load(typed(x) + i, count), scale), load(typed(weight) + i, count)), typed(y) + i, count);
    });
  }

  // With s = 1 / rms(x) and u = d_y * weight, the gradient is s * (u - x * s^2 * mean(u * x)).
  static float rms_norm_backward(void* d_x, const void* d_y, const void* x, const void* weight, int64_t n,
                                 float epsilon) {
    const auto upstream = [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      return hn::Mul(load(typed(d_y) + i, count), load(typed(weight) + i, count));
    };
    Floats squares = splat(0);
    Floats products = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = load(typed(x) + i, count);
      squares = hn::MulAdd(value, value, squares);
      products = hn::MulAdd(upstream(i, count), value, products);
    });
    const float scale = inverse_rms(squares, n, epsilon);
    const Floats along_x = splat(sum_of(products) / static_cast<float>(n) * scale * scale);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats across_x = hn::NegMulAdd(load(typed(x) + i, count), along_x, upstream(i, count));
      store(hn::MulAdd(across_x, splat(scale), load(typed(d_x) + i, count)), typed(d_x) + i, count);
    });
    return scale;
  }

  static void add_product(float* to, const void* a, const void* b, float scale, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats scaled = hn::Mul(load(typed(b) + i, count), splat(scale));
      store(hn::MulAdd(load(typed(a) + i, count), scaled, load(to + i, count)), to + i, count);
    });
  }

  static void rotary(void* x, int64_t heads, int64_t head_dim, const float* angles, float direction) {
    const int64_t half = head_dim / 2;
    for_each_vector(half, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats cosine = load(angles + i, count);
      const Floats sine = hn::Mul(load(angles + half + i, count), splat(direction));
      for (int64_t head = 0; head < heads; ++head) {
        T* pair = typed(x) + head * head_dim + i;
        const Floats low = load(pair, count);
        const Floats high = load(pair + half, count);
        store(hn::NegMulAdd(high, sine, hn::Mul(low, cosine)), pair, count);
        store(hn::MulAdd(low, sine, hn::Mul(high, cosine)), pair + half, count);
      }
    });
  }

  static void swiglu(void* y, const void* gate_up, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats gate = load(typed(gate_up) + i, count);
      store(hn::Mul(hn::Mul(gate, sigmoid(gate)), load(typed(gate_up) + n + i, count)), typed(y) + i, count);
    });
  }

  static void swiglu_backward(void* gate_up, void* d_y, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats gate = load(typed(gate_up) + i, count);
      const Floats up = load(typed(gate_up) + n + i, count);
      const Floats upstream = load(typed(d_y) + i, count);
      const Floats open = sigmoid(gate);
      const Floats silu = hn::Mul(gate, open);
      const Floats slope = hn::MulAdd(silu, hn::Sub(splat(1), open), open);
      store(hn::Mul(hn::Mul(upstream, up), slope), typed(gate_up) + i, count);
      store(hn::Mul(upstream, silu), typed(gate_up) + n + i, count);
      store(hn::Mul(silu, up), typed(d_y) + i, count);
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

  static void cross_entropy_backward(void* logits, int64_t n, float log_sum, int64_t label, float scale) {
    const bool has_label = label >= 0 && label < n;
    const float picked = has_label ? hn::GetLane(load(typed(logits) + label, 1)) : 0;
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats probability = exp_or_zero(hn::Sub(load(typed(logits) + i, count), splat(log_sum)));
      store(hn::Mul(probability, splat(scale)), typed(logits) + i, count);
    });
    if (has_label) store(splat(std::expm1(picked - log_sum) * scale), typed(logits) + label, 1);
  }
};

RowKernels row_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using L = Loops<decltype(element)>;
    return RowKernels{L::rms_norm, L::rms_norm_backward, L::add_product,  L::rotary,
                      L::swiglu,   L::swiglu_backward,   L::fold_log_sum, L::cross_entropy_backward};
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
