#include "ops/expert_kernels.h"

#include <algorithm>

#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/expert_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

using fused::GateShape;

struct Gated {
  Floats value;
  Floats by_gate;  // The slopes.
  Floats by_up;
};

// Comparisons, where Min and Max would turn a NaN into the limit.
HWY_INLINE Gated gated_at(Floats gate, Floats up, const GateShape& shape) {
  const Floats limit = splat(shape.limit);
  const auto gate_cut = hn::Gt(gate, limit);
  const auto up_cut = hn::Gt(hn::Abs(up), limit);
  gate = hn::IfThenElse(gate_cut, limit, gate);
  const Floats factor = hn::Add(hn::IfThenElse(up_cut, hn::CopySign(limit, up), up), splat(shape.up_offset));
  const Floats open = sigmoid(hn::Mul(gate, splat(shape.sharpness)));
  const Floats swish = hn::Mul(gate, open);
  const Floats slope = hn::MulAdd(hn::Mul(swish, hn::Sub(splat(1), open)), splat(shape.sharpness), open);
  return {hn::Mul(swish, factor), hn::IfThenZeroElse(gate_cut, hn::Mul(slope, factor)),
          hn::IfThenZeroElse(up_cut, swish)};
}

template <class T>
struct ExpertLoops {
  static T* typed(void* data) { return static_cast<T*>(data); }
  static const T* typed(const void* data) { return static_cast<const T*>(data); }

  // The `count` gates from the i-th on. Interleaved with their ups, they fill up to two vectors.
  static HWY_INLINE Gated read(const T* x, int64_t i, int64_t count, const GateShape& shape) {
    if (!shape.interleaved) return gated_at(load(x + i, count), load(x + shape.width + i, count), shape);
    const int64_t front = std::min(2 * count, kLanes);
    float pairs[2 * kLanes];
    store_whole(load(x + 2 * i, front), pairs);
    store_whole(load(x + 2 * i + front, std::min(2 * count - front, kLanes)), pairs + kLanes);
    Floats gate;
    Floats up;
    hn::LoadInterleaved2(FloatTag(), pairs, gate, up);
    return gated_at(gate, up, shape);
  }

  static HWY_INLINE void write(Floats gate, Floats up, T* x, int64_t i, int64_t count, const GateShape& shape) {
    if (!shape.interleaved) {
      store(gate, x + i, count);
      return store(up, x + shape.width + i, count);
    }
    const int64_t front = std::min(2 * count, kLanes);
    float pairs[2 * kLanes];
    hn::StoreInterleaved2(gate, up, FloatTag(), pairs);
    store(load_whole(pairs), x + 2 * i, front);
    store(load_whole(pairs + kLanes), x + 2 * i + front, std::min(2 * count - front, kLanes));
  }

  static void activate(void* y, const void* x, float weight, const GateShape& given) {
    const GateShape shape = given;  // A copy, which the stores cannot alias.
    for_each_vector(shape.width, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(hn::Mul(read(typed(x), i, count, shape).value, splat(weight)), typed(y) + i, count);
    });
  }

  static float activate_backward(void* x, void* d_y, float weight, const GateShape& given) {
    const GateShape shape = given;
    Floats d_weight = splat(0);
    for_each_vector(shape.width, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Gated f = read(typed(x), i, count, shape);
      const Floats upstream = load(typed(d_y) + i, count);
      d_weight = hn::MulAdd(upstream, f.value, d_weight);
      const Floats d_value = hn::Mul(upstream, splat(weight));
      write(hn::Mul(d_value, f.by_gate), hn::Mul(d_value, f.by_up), typed(x), i, count, shape);
      store(hn::Mul(f.value, splat(weight)), typed(d_y) + i, count);
    });
    return sum_of(d_weight);
  }

  static void combine(void* y, const void* sorted, std::span<const int32_t> rows, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      Floats sum = load(typed(y) + i, count);
      for (const int32_t row : rows) sum = hn::Add(sum, load(typed(sorted) + row * n + i, count));
      store(sum, typed(y) + i, count);
    });
  }

  static void scale(void* x, int64_t n, float factor) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(hn::Mul(load(typed(x) + i, count), splat(factor)), typed(x) + i, count);
    });
  }

  static float dot(const void* a, const void* b, int64_t n) {
    Floats sums = splat(0);
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      sums = hn::MulAdd(load(typed(a) + i, count), load(typed(b) + i, count), sums);
    });
    return sum_of(sums);
  }
};

ExpertKernels expert_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using L = ExpertLoops<decltype(element)>;
    return ExpertKernels{L::activate, L::activate_backward, L::combine, L::scale, L::dot};
  });
}

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(expert_table);

ExpertKernels expert_kernels(DType type) { return HWY_DYNAMIC_DISPATCH(expert_table)(type); }

}  // namespace shardfit::ops::kernels
#endif
