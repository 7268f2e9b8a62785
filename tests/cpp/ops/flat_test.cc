// The ops on flat arrays, and what holds for all ops: checked operands and bounded temporaries.
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <thread>

#include "device/tier_check.h"
#include "ops/allocation_probe.h"
#include "ops/harness.h"

namespace shardfit::ops::test {
namespace {

constexpr std::array<int64_t, 6> kLengths{0, 1, 7, 16, 33, 40'003};

// Equal, where NaN equals NaN and the zeros differ.
bool is_same(const Tensor& got, const Tensor& want) {
  const Tensor a = got.cpu();
  return ((a.eq(want) & a.signbit().eq(want.signbit())) | (a.isnan() & want.isnan())).all().item<bool>();
}

Tensor floats_of(const Tensor& bits) { return bits.to(at::kInt).view(at::kFloat); }

class Convert : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, Convert, testing::ValuesIn(variants()), testing::PrintToStringParamName());

TEST_P(Convert, RoundsEveryKindOfValueAsATenDoes) {
  const Tensor shorts = at::arange(-32768, 32768, at::kShort);
  // Every upper half, with lower halves at and around the ties of bf16 and fp16.
  const Tensor lower =
      at::tensor({0, 1, 0xfff, 0x1000, 0x1001, 0x2000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff});
  const Tensor floats = floats_of(shorts.to(at::kLong).unsqueeze(1) * 65536 + lower).flatten();
  for (const Tensor& all : {floats, shorts.view(at::kBFloat16), shorts.view(at::kHalf)}) {
    for (const Tensor& from : {all, all.narrow(0, 49'000, 13), all.narrow(0, 0, 0)}) {
      const Tensor to = garbage(from.sizes());
      convert(to, place(from));
      EXPECT_TRUE(is_same(to, from.to(type()))) << "from " << from.scalar_type();
    }
  }
}

// The parameter's type is the gradient's.
class Gradients : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, Gradients, testing::ValuesIn(variants({DType::kFloat32, DType::kBFloat16})),
                         testing::PrintToStringParamName());

TEST_P(Gradients, AccumulateGivesANeighbourOfTheSumAndTheSameOneInEveryFormAndCut) {
  constexpr int64_t kFirst = (int64_t{3} << 32) - 20;  // The index's lower half wraps.
  for (const int64_t n : kLengths) {
    const Tensor start = random({n}), terms = at::randn({n}), whole = place(start), parts = place(start);
    accumulate(whole, place(terms), 5, kFirst);
    EXPECT_TRUE(is_close(whole, start.to(at::kDouble) + terms, {.of_each = 2}));
    for (int64_t first = 0, length = 1; first < n; first += length, length = length * 3 + 1) {
      accumulate(parts.slice(0, first, first + length), place(terms.slice(0, first, first + length)), 5,
                 kFirst + first);
    }
    EXPECT_TRUE(whole.equal(parts));
    use("portable");
    accumulate(start, terms, 5, kFirst);
    use(GetParam().form);
    EXPECT_TRUE(is_same(whole, start));
  }
}

TEST_P(Gradients, AccumulateKeepsNaNAndInfinity) {
  const Tensor terms = floats_of(at::tensor({0x7fffffff, -1, 0x7f800001, 0x7f800000, -0x800000})).repeat({41});
  const Tensor sums = place(random({terms.numel()}));
  accumulate(sums, place(terms), 1, 0);
  EXPECT_TRUE(is_same(sums.to(at::kFloat), terms));
}

TEST_P(Gradients, SquaresAreSummedInFp64AndAreNonFiniteOnlyIfAnElementIs) {
  for (const int64_t n : kLengths) {
    for (const double deviation : {1e-30, 1.0, 1e37}) {
      const Tensor x = random({n}, deviation);
      const double start = deviation * deviation, want = start + x.to(at::kDouble).square().sum().item<double>();
      const Tensor total = place(at::full({1}, start, at::kDouble));
      add_squares(total, place(x));
      EXPECT_NEAR(total.item<double>(), want, want * 1e-12);
    }
    for (const double bad : {kNaN, kInfinity, -kInfinity}) {
      if (n == 0) continue;
      const Tensor x = random({n}), total = place(at::zeros({1}, at::kDouble));
      x[n - 1].fill_(bad);
      add_squares(total, place(x));
      EXPECT_FALSE(all_finite(total));
    }
  }
}

TEST_P(Gradients, AdamWFollowsAnFp64LoopAndOnlyReadsTheGradient) {
  AdamStep step{.learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-2, .weight_decay = 0.3};
  const std::array<double, 4> scales{1, 0.25, 0.9, 1};
  for (const int64_t n : kLengths) {
    const Tensor start = at::randn({n}), gradients = random({4, n});
    Tensor w = start.to(at::kDouble), m = w * 0, v = w * 0;
    for (int t = 1; t <= 4; ++t) {
      const Tensor g = gradients[t - 1].to(at::kDouble) * scales[t - 1];
      m = m * step.beta1 + g * (1 - step.beta1);
      v = v * step.beta2 + g * g * (1 - step.beta2);
      const Tensor direction =
          m / (1 - std::pow(step.beta1, t)) / ((v / (1 - std::pow(step.beta2, t))).sqrt() + step.epsilon);
      w = w - (direction + w * step.weight_decay) * step.learning_rate;
    }
    const auto run = [&] {
      Tensors state{place(start), place(start * 0), place(start * 0), place(gradients)};
      for (step.step = 1; step.step <= 4; ++step.step) {
        step.gradient_scale = scales[step.step - 1];
        adamw(state[0], state[1], state[2], state[3][step.step - 1], step);
      }
      EXPECT_TRUE(is_same(state.back(), gradients));
      state.pop_back();
      return state;
    };
    expect_results(run, {w, m, v});
  }
}

class StochasticRounding : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, StochasticRounding, testing::ValuesIn(variants({DType::kBFloat16})),
                         testing::PrintToStringParamName());

TEST_P(StochasticRounding, IsUnbiasedAndIndependentAcrossSeedsAndElements) {
  constexpr int64_t kCount = 1 << 18;
  constexpr double kStep = 0x1p-7;  // Of bf16, above 1.
  // 1 where 1 + fraction * kStep, or its negative, was rounded away from zero.
  const auto rounded_up = [&](double fraction, double sign, std::uint64_t seed, int64_t first_index) {
    const Tensor sums = place(at::full({kCount}, sign, type()));
    accumulate(sums, place(at::full({kCount}, sign * fraction * kStep)), seed, first_index);
    return (sums.cpu().to(at::kDouble).abs() - 1) / kStep;
  };
  const auto expect_rate = [](const Tensor& events, double p) {  // Within four standard errors.
    EXPECT_NEAR(events.mean().item<double>(), p, 4 * std::sqrt(p * (1 - p) / kCount));
  };
  for (const double fraction : {0.0, 0x1p-10, 0.25, 0.5, 0.9375}) {
    expect_rate(rounded_up(fraction, 1, 1, 0), fraction);
    expect_rate(rounded_up(fraction, -1, 2, 0), fraction);
  }
  const Tensor coins = rounded_up(0.5, 1, 7, 0);
  expect_rate(coins * rounded_up(0.5, 1, 8, 0), 0.25);
  for (const int64_t lag : {1L, 2L, 576L, 65536L, 1L << 31, 1L << 32})
    expect_rate(coins * rounded_up(0.5, 1, 7, lag), 0.25);
}

TEST_P(StochasticRounding, DependsOnTheSeedAndTheIndexAlone) {
  const Tensor start = random({100}), terms = at::randn({100});
  EXPECT_TRUE(rc::check([&](std::uint64_t seed, std::uint16_t upper_half) {
    const int64_t first = ((upper_half + int64_t{1}) << 32) + *rc::gen::inRange(-150, 50);
    const int64_t begin = *rc::gen::inRange(0, 101), end = *rc::gen::inRange<int64_t>(begin, 101);
    const Tensor whole = place(start), part = place(start.slice(0, begin, end));
    accumulate(whole, place(terms), seed, first);
    accumulate(part, place(terms.slice(0, begin, end)), seed, first + begin);
    return part.equal(whole.slice(0, begin, end));
  }));
}

// ---- All ops

// Calls each op but attention once, on operands of rows x width. `allocate` makes every operand.
std::vector<std::pair<std::string, std::function<Tensor()>>> every_op(
    int64_t rows, int64_t width, const std::function<Tensor(at::IntArrayRef, at::ScalarType)>& allocate) {
  const auto narrow = [&](at::IntArrayRef sizes) { return allocate(sizes, at::kBFloat16); };
  const auto wide = [&](at::IntArrayRef sizes) { return allocate(sizes, at::kFloat); };
  const Tensor x = narrow({rows, width}), y = narrow({rows, width}), z = narrow({rows, width});
  const Tensor gate_up = narrow({rows, 2 * width}), weight = narrow({width}), matrix = narrow({width, 3});
  const Tensor w = wide({rows, width}), m = wide({rows, width}), v = wide({rows, width}), d_weight = wide({width});
  const Tensor product = wide({rows, 3}), table = wide({rows, width / 2}), sums = wide({rows}), picked = wide({rows});
  const Tensor total = allocate({1}, at::kDouble);
  const Tensor order = allocate({rows}, at::kInt).copy_(at::arange(rows).flip(0));
  const Norm layer_norm{NormKind::kLayer, 1e-5, weight, narrow({width})};
  const Tensor d_bias = wide({width});
  v.abs_();
  const AdamStep step{.learning_rate = 0.1, .beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-3, .gradient_scale = 0.5};
  return {
      {"matmul", [=] { return matmul(product, x, matrix, Into::kAdd), product; }},
      {"add_bias", [=] { return add_bias(x, weight), x; }},
      {"bias_backward", [=] { return bias_backward(d_weight, x), d_weight; }},
      {"norm", [=] { return norm(y, x, layer_norm), y; }},
      {"norm_backward", [=] { return norm_backward(z, d_weight, d_bias, y, x, layer_norm), z; }},
      {"rotary",
       [=] {
         return rotary(x, {2, width / 2}, table, order, false), x;
       }},
      {"activate", [=] { return activate(y, gate_up, Activation::kSilu), y; }},
      {"activate_backward", [=] { return activate_backward(gate_up, y, Activation::kGeluTanh), gate_up; }},
      {"dropout",
       [=] {
         return dropout(z, x, {0.3, order, 1}, Into::kReplace), z;
       }},
      {"soft_cap", [=] { return soft_cap(x, 30), x; }},
      {"copy_rows", [=] { return copy_rows(y, order, x, Tensor()), y; }},
      {"add_rows", [=] { return add_rows(w, Tensor(), x, order), w; }},
      {"cross_entropy_tile", [=] { return cross_entropy_tile(sums, picked, x, order, 0), sums; }},
      {"cross_entropy_backward", [=] { return cross_entropy_backward(x, sums, order, 0, 1, 30), x; }},
      {"convert", [=] { return convert(y, w), y; }},
      {"accumulate", [=] { return accumulate(z, w, 1, 0), z; }},
      {"add_squares", [=] { return add_squares(total, z), total; }},
      {"adamw", [=] { return adamw(w, m, v, z, step), w; }},
  };
}

TEST(EveryOp, KeepsWithinItsTemporariesAndAgreesAcrossSlices) {
  constexpr int64_t kWidth = 1000;
  constexpr int64_t kRows = kPortableSliceElements / kWidth + 50;
  at::manual_seed(1);
  const Tensor noise = at::randn({1009});
  Tensors operands;
  const auto tuned = every_op(kRows, kWidth, [&](at::IntArrayRef sizes, at::ScalarType type) {
    const int64_t count = c10::multiply_integers(sizes);
    const Tensor values = noise.roll(std::ssize(operands)).to(type).repeat({ceil_div(count, noise.numel())});
    return operands.emplace_back(values.narrow(0, 0, count).view(sizes));
  });
  std::size_t next = 0;
  const auto portable =
      every_op(kRows, kWidth, [&](at::IntArrayRef, at::ScalarType) { return operands[next++].clone(); });

  for (std::size_t i = 0; i < tuned.size(); ++i) {
    SCOPED_TRACE(tuned[i].first);
    Tensor got, want;
    use_portable_form_on_cpu(true);
    EXPECT_LE(AllocationProbe::peak_of([&] { got = portable[i].second(); }),
              kPortableTemporaries * kPortableSliceElements * 4);
    use_portable_form_on_cpu(false);
    EXPECT_EQ(AllocationProbe::peak_of([&] { want = tuned[i].second(); }), 0);
    // Both sides of the boundary between the slices.
    const auto end = [](const Tensor& x) { return x.slice(0, -100); };
    EXPECT_TRUE(is_close(end(got), end(want), {.of_each = 4}));
    got.copy_(want);  // So that roundings do not add up from op to op.
  }
}

TEST(EveryOp, TakesThePortableFormIfTheEnvironmentSaysSo) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A fresh process, which has not read the variable yet.
  const auto exit_with_form = [](const char* setting) {
    setenv("SHARDFIT_PORTABLE_OPS", setting, 1);
    const Tensor total = at::zeros({1}, at::kDouble), x = at::zeros({8});
    std::_Exit(AllocationProbe::peak_of([&] { add_squares(total, x); }) > 0 ? 11
                                                                            : 10);  // The tuned form allocates nothing.
  };
  EXPECT_EXIT(exit_with_form("0"), testing::ExitedWithCode(10), "");
  EXPECT_EXIT(exit_with_form("1"), testing::ExitedWithCode(11), "");
}

TEST(EveryOp, RefusesEachOperandFromAnotherTier) {
  Tensors operands;
  auto calls = every_op(
      4, 8, [&](at::IntArrayRef sizes, at::ScalarType type) { return operands.emplace_back(at::zeros(sizes, type)); });
  const Tensor qkv = operands.emplace_back(at::zeros({1, 6})), out = operands.emplace_back(at::zeros({1, 2}));
  const Tensor d_out = operands.emplace_back(at::zeros({1, 2})), log_sums = operands.emplace_back(at::zeros({1, 1}));
  const PackedRows rows{{0, 1}, operands.emplace_back(at::tensor({0, 1}, at::kInt))};
  const AttentionShape shape{1, 1, 2, 0, 0, 0, 0, {0.1, operands.emplace_back(at::zeros({1}, at::kInt))}};
  calls.emplace_back("attention", [&] { return attention(out, log_sums, qkv, rows, shape), out; });
  calls.emplace_back("attention_backward",
                     [&] { return attention_backward(qkv, d_out, out, log_sums, rows, shape), qkv; });

  std::vector<int> refusals(calls.size());
  std::thread([&] {
    set_thread_tier(Tier::kDevice);
    for (const Tensor& operand : operands) {
      const TierRange range(Tier::kHost, operand.data_ptr(), {static_cast<int64_t>(operand.nbytes())});
      for (std::size_t i = 0; i < calls.size(); ++i) {
        try {
          calls[i].second();
        } catch (const std::logic_error& error) {
          EXPECT_THAT(error.what(), testing::StartsWith(calls[i].first + " was given host memory"));
          ++refusals[i];
        }
      }
    }
  }).join();
  // The number of tensors that each call takes from `operands`.
  EXPECT_THAT(refusals, testing::ElementsAre(3, 2, 2, 4, 7, 3, 2, 2, 3, 1, 3, 3, 4, 3, 2, 2, 2, 4, 5, 6));
}

TEST(EveryOp, RefusesWrongShapesTypesStridesAndIndices) {
  use_portable_form_on_cpu(false);
  const Tensor x = at::zeros({4, 4}), half = x.to(at::kHalf);
  EXPECT_THROW(add_bias(x, at::zeros({3})), std::logic_error);
  EXPECT_THROW(norm(half, x, {NormKind::kRms, 1e-5, x[0]}), std::logic_error);
  EXPECT_THROW(norm(x, x, {NormKind::kLayer, 1e-5, x[0]}), std::logic_error);
  EXPECT_THROW(activate(at::zeros({4, 3}), x, Activation::kSilu), std::logic_error);
  EXPECT_THROW(dropout(x, x, {0.5, at::zeros({3}, at::kInt)}, Into::kAdd), std::logic_error);
  EXPECT_THROW(dropout(x, x, {1, at::zeros({4}, at::kInt)}, Into::kAdd), std::logic_error);
  EXPECT_THROW(rotary(x, {1, 4, 1}, x, at::arange(4, at::kInt), false), std::logic_error);
  EXPECT_THROW(convert(half, x.t()), std::logic_error);
  EXPECT_THROW(accumulate(half, x, 0, 0), std::logic_error);
  EXPECT_THROW(matmul(x, half, x, Into::kAdd), std::logic_error);
  EXPECT_THROW(copy_rows(x, Tensor(), x, at::tensor({4}, at::kInt)), std::logic_error);
  EXPECT_THROW(add_rows(x, at::tensor({-1}, at::kInt), x, Tensor()), std::logic_error);
  EXPECT_THROW(rotary(x, {1, 4}, at::zeros({3, 4}), at::arange(4, at::kInt), false), std::logic_error);
}

}  // namespace
}  // namespace shardfit::ops::test
