// The activations on vectors. Highway includes this once for each instruction set, hence the guard.
#if defined(SHARDFIT_OPS_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDFIT_OPS_ACTIVATION_INL_H
#undef SHARDFIT_OPS_ACTIVATION_INL_H
#else
#define SHARDFIT_OPS_ACTIVATION_INL_H
#endif

#include <initializer_list>

#include "base/functions.h"
#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {

struct Activated {
  Floats value;
  Floats slope;
};

// x times the normal distribution's function, whose tail is formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
HWY_INLINE Activated exact_gelu(Floats x) {
  const Floats t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F * 0.70710678F), splat(1)));
  Floats series = splat(1.061405429F / 2);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, splat(term / 2));
  }
  const Floats bell = exp_or_zero(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
  const Floats tail = hn::Mul(hn::Mul(series, t), bell);
  const Floats below = hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail));
  return {hn::Mul(x, below), hn::MulAdd(hn::Mul(x, bell), splat(0.39894228F), below)};
}

// The others are x * sigmoid(u): u = x for SiLU, and u = 2 sqrt(2 / pi) (x + 0.044715 x^3) for GELU by tanh.
HWY_INLINE Activated activated(Floats x, Activation f) {
  if (f == Activation::kGelu) return exact_gelu(x);
  Floats u = x;
  Floats u_slope = splat(1);
  if (f == Activation::kGeluTanh) {
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    const Floats square = hn::Mul(x, x);
    u = hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear)));
    u_slope = hn::MulAdd(square, splat(3 * kCubic), splat(kLinear));
  } else if (f == Activation::kQuickGelu) {
    u_slope = splat(kQuickGeluSlope);
    u = hn::Mul(x, u_slope);
  }
  const Floats open = sigmoid(u);
  const Floats value = hn::Mul(x, open);
  return {value, hn::MulAdd(hn::Mul(value, hn::Sub(splat(1), open)), u_slope, open)};
}

}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
