// The activations on vectors. Highway includes this once for each instruction set, hence the guard.
#if defined(SHARDFIT_OPS_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDFIT_OPS_ACTIVATION_INL_H
#undef SHARDFIT_OPS_ACTIVATION_INL_H
#else
#define SHARDFIT_OPS_ACTIVATION_INL_H
#endif

#include "base/functions.h"
#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {

struct Activated {
  Floats value;
  Floats slope;
};

// Both activations are x * sigmoid(u): u = x for SiLU, and u = 2 sqrt(2 / pi) (x + 0.044715 x^3) for GELU.
HWY_INLINE Activated activated(Floats x, Activation f) {
  Floats u = x;
  Floats u_slope = splat(1);
  if (f == Activation::kGeluTanh) {
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Floats square = hn::Mul(x, x);
    u = hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear)));
    u_slope = hn::MulAdd(square, splat(3 * kCubic), splat(kLinear));
  }
  const Floats open = sigmoid(u);
  const Floats value = hn::Mul(x, open);
  return {value, hn::MulAdd(hn::Mul(value, hn::Sub(splat(1), open)), u_slope, open)};
}

}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
