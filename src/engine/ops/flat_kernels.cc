// The loops over flat arrays, and the choice of instruction set.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "ops/kernels.h"
#include "ops/rounding_noise.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/flat_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

template <class To, class From>
void convert(void* to, const void* from, int64_t n) {
  if constexpr (std::is_same_v<To, From>) {
    std::memmove(to, from, n * sizeof(To));
  } else {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      store(load(static_cast<const From*>(from) + i, count), static_cast<To*>(to) + i, count);
    });
  }
}

template <class To, class From>
void add(void* to, const void* from, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    To* sum = static_cast<To*>(to) + i;
    store(hn::Add(load(sum, count), load(static_cast<const From*>(from) + i, count)), sum, count);
  });
}

// Squares in fp64, where no finite element overflows.
template <class T>
double sum_squares(const void* x, int64_t n) {
  using DoubleTag = hn::ScalableTag<double>;
  constexpr int64_t kDoubles = hn::MaxLanes(DoubleTag());
  const auto widened = [](const float* from) SHARDFIT_VECTOR_BODY {
    return hn::PromoteTo(DoubleTag(), hn::LoadU(hn::Rebind<float, DoubleTag>(), from));
  };
  constexpr int kChains = 4;  // Sums that do not wait for each other.
  constexpr int64_t kRun = kChains * kLanes;
  hn::Vec<DoubleTag> low_sums[kChains], high_sums[kChains];
  SHARDFIT_UNROLLED for (int j = 0; j < kChains; ++j) low_sums[j] = high_sums[j] = hn::Zero(DoubleTag());
  const auto add = [&](int chain, int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    float values[kLanes];
    store_whole(load(static_cast<const T*>(x) + i, count), values);
    const auto low = widened(values);
    low_sums[chain] = hn::MulAdd(low, low, low_sums[chain]);
    if constexpr (kDoubles < kLanes) {
      const auto high = widened(values + kDoubles);
      high_sums[chain] = hn::MulAdd(high, high, high_sums[chain]);
    }
  };
  int64_t first = 0;
  for (; first + kRun <= n; first += kRun) {
    SHARDFIT_UNROLLED for (int j = 0; j < kChains; ++j) add(j, first + j * kLanes, kLanes);
  }
  for_each_vector(n - first, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY { add(0, first + i, count); });
  auto sum = hn::Zero(DoubleTag());
  SHARDFIT_UNROLLED for (int j = 0; j < kChains; ++j) sum = hn::Add(sum, hn::Add(low_sums[j], high_sums[j]));
  return hn::GetLane(hn::SumOfLanes(DoubleTag(), sum));
}

// The moments of a weight that gets no more gradient would otherwise decay to a denormal, and stay there.
HWY_INLINE Floats without_denormals(Floats v) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(v), splat(std::numeric_limits<float>::min())), v);
}

template <class T>
void adamw(float* weights, float* first_moment, float* second_moment, const void* gradient, int64_t n,
           const AdamFactors& factors) {
  const AdamFactors f = factors;  // A copy, which the stores cannot alias.
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    // The loop is bound by memory, and the processor does not fetch four streams quite early enough by itself.
    const int64_t ahead = std::min(i + 128, n - 1);
    __builtin_prefetch(static_cast<const T*>(gradient) + ahead);
    __builtin_prefetch(first_moment + ahead);
    __builtin_prefetch(second_moment + ahead);
    __builtin_prefetch(weights + ahead);
    const Floats g = hn::Mul(load(static_cast<const T*>(gradient) + i, count), splat(f.gradient_scale));
    Floats m = load(first_moment + i, count);
    Floats v = load(second_moment + i, count);
    m = without_denormals(hn::MulAdd(hn::Sub(g, m), splat(f.one_minus_beta1), m));
    v = without_denormals(hn::MulAdd(hn::Mul(g, splat(f.one_minus_beta2)), g, hn::Mul(v, splat(f.beta2))));
    const Floats direction = hn::Div(m, hn::MulAdd(hn::Sqrt(v), splat(f.second_correction), splat(f.epsilon)));
    const Floats decayed = hn::Mul(load(weights + i, count), splat(f.decay));
    store(m, first_moment + i, count);
    store(v, second_moment + i, count);
    store(hn::NegMulAdd(direction, splat(f.step_size), decayed), weights + i, count);
  });
}

template <class T>
void add_stochastically(void* bf16, const void* from, int64_t n, std::uint32_t counter) {
  const Ints lanes = hn::Iota(IntTag(), 0);
  for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
    const Ints counters = hn::Add(lanes, splat_int(static_cast<int32_t>(counter + i)));
    const Ints noise = through_noise_rounds(hn::Mul(counters, splat_int(kNoiseSpread)));
    BFloat16* to = static_cast<BFloat16*>(bf16) + i;
    const Floats sum = hn::Add(load(to, count), load(static_cast<const T*>(from) + i, count));
    store(round_to_bf16(sum, upper_half(noise)), to, count);
  });
}

FlatKernels flat_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using T = decltype(element);
    return FlatKernels{sum_squares<T>, adamw<T>, add_stochastically<T>};
  });
}

PairKernels pair_table(DType to, DType from) {
  return with_element(to, [from](auto to_element) HWY_ATTR {
    using To = decltype(to_element);
    return with_element(from, [](auto from_element) HWY_ATTR {
      using From = decltype(from_element);
      return PairKernels{convert<To, From>, add<To, From>};
    });
  });
}

int64_t compiled_target() { return HWY_TARGET; }

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {
namespace {

// Taken once, because Highway reports only the forced target after use_instruction_set().
const std::vector<int64_t>& usable_targets() {
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

}  // namespace

HWY_EXPORT(flat_table);
HWY_EXPORT(pair_table);
HWY_EXPORT(compiled_target);

FlatKernels flat_kernels(DType type) { return HWY_DYNAMIC_DISPATCH(flat_table)(type); }

PairKernels pair_kernels(DType to, DType from) { return HWY_DYNAMIC_DISPATCH(pair_table)(to, from); }

std::string_view instruction_set() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(compiled_target)()); }

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const int64_t target : usable_targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_instruction_set(std::string_view name) {
  for (const int64_t target : usable_targets()) {
    if (name == hwy::TargetName(target)) hwy::SetSupportedTargetsForTest(target);
  }
  SHARDFIT_ASSERT(instruction_set() == name);
}

}  // namespace shardfit::ops::kernels
#endif
