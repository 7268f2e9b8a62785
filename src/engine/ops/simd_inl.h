// What the kernels share: fp32 vectors loaded from and stored to any of the three types, a safe exp, and noise.
// Highway includes this once for each instruction set, hence the guard.
#if defined(SHARDFIT_OPS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDFIT_OPS_SIMD_INL_H
#undef SHARDFIT_OPS_SIMD_INL_H
#else
#define SHARDFIT_OPS_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cstring>

#include "base/dtype.h"
#include "ops/dropout_noise.h"

// Marks the body of a loop over vectors.
#undef SHARDFIT_VECTOR_BODY
#define SHARDFIT_VECTOR_BODY HWY_ATTR __attribute__((always_inline))

// For the short loops whose arrays must become registers.
#undef SHARDFIT_UNROLLED
#define SHARDFIT_UNROLLED _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using BFloat16 = hwy::bfloat16_t;
using Float16 = hwy::float16_t;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using ShortTag = hn::Rebind<std::uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

constexpr int64_t kLanes = hn::MaxLanes(FloatTag());

HWY_INLINE Floats splat(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Ints splat_int(int32_t value) { return hn::Set(IntTag(), value); }
HWY_INLINE Ints bits_of(Floats v) { return hn::BitCast(IntTag(), v); }
HWY_INLINE Floats from_bits(Ints v) { return hn::BitCast(FloatTag(), v); }
HWY_INLINE float sum_of(Floats v) { return hn::GetLane(hn::SumOfLanes(FloatTag(), v)); }

// The 16 bits of each element, in the low half of its lane.
HWY_INLINE Ints load_shorts(const void* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(ShortTag(), static_cast<const std::uint16_t*>(from)));
}
HWY_INLINE void store_shorts(Ints v, void* to) {
  hn::StoreU(hn::DemoteTo(ShortTag(), v), ShortTag(), static_cast<std::uint16_t*>(to));
}
HWY_INLINE Ints upper_half(Ints v) {
  return hn::BitCast(IntTag(), hn::ShiftRight<16>(hn::BitCast(hn::RebindToUnsigned<IntTag>(), v)));
}

// `if_nan` in the lanes where v is NaN, and `otherwise` in the rest.
HWY_INLINE Ints select_nan(Floats v, Ints if_nan, Ints otherwise) {
  return hn::IfThenElse(hn::RebindMask(IntTag(), hn::IsNaN(v)), if_nan, otherwise);
}

// Adds `carry` (below 2^16) to the bits of v and cuts off the lower half. A NaN could carry into the sign, or lose its
// whole payload, so it is replaced.
HWY_INLINE Floats round_to_bf16(Floats v, Ints carry) {
  return from_bits(select_nan(v, splat_int(0x7fc00000), hn::And(hn::Add(bits_of(v), carry), splat_int(-0x10000))));
}

HWY_INLINE Floats load_whole(const float* from) { return hn::LoadU(FloatTag(), from); }
HWY_INLINE void store_whole(Floats v, float* to) { hn::StoreU(v, FloatTag(), to); }

// Highway's own demotion to bf16 truncates.
HWY_INLINE Floats load_whole(const BFloat16* from) { return from_bits(hn::ShiftLeft<16>(load_shorts(from))); }
HWY_INLINE void store_whole(Floats v, BFloat16* to) {
  const Ints odd = hn::And(upper_half(bits_of(v)), splat_int(1));
  store_shorts(upper_half(bits_of(round_to_bf16(v, hn::Add(odd, splat_int(0x7fff))))), to);
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)
using HalfTag = hn::Rebind<Float16, FloatTag>;
HWY_INLINE Floats load_whole(const Float16* from) { return hn::PromoteTo(FloatTag(), hn::LoadU(HalfTag(), from)); }
HWY_INLINE void store_whole(Floats v, Float16* to) { hn::StoreU(hn::DemoteTo(HalfTag(), v), HalfTag(), to); }
#else
// Highway's emulation of fp16 truncates, and knows neither infinity nor NaN.
HWY_INLINE Floats load_whole(const Float16* from) {
  const Ints half = load_shorts(from);
  const Ints magnitude = hn::ShiftLeft<13>(hn::And(half, splat_int(0x7fff)));
  const Ints finite = bits_of(hn::Mul(from_bits(magnitude), splat(0x1p112F)));  // Moves the bias from 15 to 127.
  const Ints value =
      hn::IfThenElse(hn::Lt(magnitude, splat_int(0x7c00 << 13)), finite, hn::Or(magnitude, splat_int(0x7f800000)));
  return from_bits(hn::Or(value, hn::ShiftLeft<16>(hn::And(half, splat_int(0x8000)))));
}
HWY_INLINE void store_whole(Floats v, Float16* to) {
  const Floats size = hn::Min(hn::Abs(v), splat(65536.0F));  // Which is infinity in fp16.
  const Ints odd = hn::And(hn::ShiftRight<13>(bits_of(size)), splat_int(1));
  const Ints normal = hn::ShiftRight<13>(hn::Add(bits_of(size), hn::Add(odd, splat_int(0xfff - (112 << 23)))));
  // The last place of 0.5 is 2^-24, so the addition itself rounds to a subnormal.
  const Ints subnormal = hn::Sub(bits_of(hn::Add(size, splat(0.5F))), bits_of(splat(0.5F)));
  const Ints value = hn::IfThenElse(hn::Lt(bits_of(size), bits_of(splat(0x1p-14F))), subnormal, normal);
  const Ints sign = hn::And(upper_half(bits_of(v)), splat_int(0x8000));
  store_shorts(select_nan(v, splat_int(0x7e00), hn::Or(value, sign)), to);
}
#endif

// The first `count` lanes; the others load as 0.
template <class T>
HWY_INLINE Floats load(const T* from, int64_t count) {
  if (count == kLanes) return load_whole(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load_whole(padded);
}

template <class T>
HWY_INLINE void store(Floats v, T* to, int64_t count) {
  if (count == kLanes) return store_whole(v, to);
  T padded[kLanes];
  store_whole(v, padded);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(i, count) for each vector of n elements. `count` is the constant kLanes in all calls but the last.
template <class Body>
HWY_INLINE void for_each_vector(int64_t n, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, (n - i) % kLanes);
}

// exp(x) for x <= 0, and NaN for NaN, which Highway's Exp turns into 0. Results below exp(-40) = 4e-18 are 0: they
// change no fp32 sum, and would become denormal, and so slow, in the matrix products that follow.
// It is 2^n exp(r) with x = n ln 2 + r, and Taylor's series for exp(r), whose remainder is below 1e-8.
HWY_INLINE Floats exp_or_zero(Floats x) {
  const auto negligible = hn::Lt(x, splat(-40.0F));
  x = hn::IfThenZeroElse(negligible, x);
  const Floats rounder = splat(0x1.8p23F + 127);  // Added to a number, leaves n + 127 in the lowest bits.
  const Floats biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Floats n = hn::Sub(biased, rounder);
  const Floats r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  Floats series = hn::MulAdd(r, splat(1.0F / 5040), splat(1.0F / 720));
  series = hn::MulAdd(series, r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  return hn::IfThenZeroElse(negligible, hn::Mul(series, from_bits(hn::ShiftLeft<23>(bits_of(biased)))));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_or_zero(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

// cap * tanh(x / cap), and NaN for NaN.
HWY_INLINE Floats capped(Floats x, float cap) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Mul(hn::Tanh(FloatTag(), hn::Mul(x, splat(1 / cap))), splat(cap)));
}

// The derivative of that, from its result.
HWY_INLINE Floats cap_slope(Floats y, float cap) {
  const Floats tanh = hn::Mul(y, splat(1 / cap));
  return hn::NegMulAdd(tanh, tanh, splat(1));
}

HWY_INLINE Ints through_noise_rounds(Ints x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<kNoiseRounds[0].shift>(x)), splat_int(kNoiseRounds[0].multiplier));
  return hn::Mul(hn::Xor(x, hn::ShiftRight<kNoiseRounds[1].shift>(x)), splat_int(kNoiseRounds[1].multiplier));
}

// 0 where draw(seeds, indices) drops an element, and the rule's factor elsewhere.
HWY_INLINE Floats dropout_factors(Ints seeds, Ints indices, DropRule rule) {
  const Ints drawn = through_noise_rounds(hn::Xor(seeds, hn::Mul(indices, splat_int(kNoiseSpread))));
  return hn::IfThenZeroElse(hn::RebindMask(FloatTag(), hn::Lt(drawn, splat_int(rule.threshold))), splat(rule.factor));
}

// Calls body with a value of the element type.
template <class Body>
HWY_INLINE auto with_element(DType type, const Body& body) {
  return type == DType::kFloat32 ? body(float{}) : type == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
