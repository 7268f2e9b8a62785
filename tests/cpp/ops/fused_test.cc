// What the fused form adds to the tests that every form takes: the ops that are two in one, wide rows, and the
// switches.
#include "ops/allocation_probe.h"
#include "ops/harness.h"

namespace shardfit::ops::test {
namespace {

class TwoInOne : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, TwoInOne, testing::ValuesIn(variants()), testing::PrintToStringParamName());

// The wider rows take a block several turns, the last of them with a part of its threads.
TEST_P(TwoInOne, ANormWithItsCopyAndItsBackwardAgreeWithAutogradOnWideRows) {
  for (const int64_t width : {7, 896, 2056, 5121}) {
    const Tensor x = random({5, width}), weight = random({width}), d_y = random({5, width});
    const Tensor exact_x = leaf(x), exact_weight = leaf(weight);
    const Tensor y = exact_x / (exact_x.square().mean(1, true) + 1e-6).sqrt() * exact_weight;
    y.backward(d_y.to(at::kDouble));
    const auto run = [&] {
      const Norm settings{NormKind::kRms, 1e-6, place(weight)};
      const Tensor copy = garbage(x.sizes());
      Tensors results{garbage(x.sizes()), place(x * 0), place(at::zeros({width}))};
      norm_and_copy(results[0], copy, place(x), settings);
      EXPECT_TRUE(copy.cpu().equal(x));
      norm_backward(results[1], results[2], Tensor(), place(d_y), copy, settings);
      return results;
    };
    expect_results(run, {y, exact_x.grad(), exact_weight.grad()});
  }
}

TEST_P(TwoInOne, AdamWWithItsCastGivesTheBitsOfTheTwoInTurn) {
  const AdamStep step{.learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-2, .weight_decay = 0.3};
  const at::ScalarType narrow = type() == at::kHalf ? at::kHalf : at::kBFloat16;
  for (const int64_t n : {0, 1, 7, 4096, 4099}) {
    const Tensor start = at::randn({3, n}).abs(), apart = place(start), together = place(start);
    const Tensor gradient = place(at::randn({n}).to(type() == at::kHalf ? at::kFloat : type()));
    const Tensor rounded = garbage({n}, narrow);
    adamw(apart[0], apart[1], apart[2], gradient, step);
    adamw_and_cast(rounded, together[0], together[1], together[2], gradient, step);
    EXPECT_TRUE(together.equal(apart));
    EXPECT_TRUE(rounded.equal(apart[0].to(narrow)));
  }
}

class Emulated : public OpTest {};
INSTANTIATE_TEST_SUITE_P(, Emulated, testing::Values(Variant{"emulated", DType::kBFloat16}),
                         testing::PrintToStringParamName());

TEST_P(Emulated, AnOpThatIsSwitchedOffTakesThePortableFormAndTheOthersStayFused) {
  const Tensor x = random({4, 64});
  const Dropout mask{0.5, random_keys(4)};
  const auto is_fused = [](const std::function<void()>& op) { return AllocationProbe::peak_of(op) == 0; };
  EXPECT_TRUE(is_fused([&] { soft_cap(x, 3); }));
  EXPECT_TRUE(fused::switch_off("soft_cap"));
  EXPECT_FALSE(is_fused([&] { soft_cap(x, 3); }));
  EXPECT_TRUE(is_fused([&] { dropout(x, x, mask, Into::kReplace); }));
  EXPECT_FALSE(fused::switch_off("soft_cap"));
  EXPECT_FALSE(fused::switch_off("matmul"));
}

}  // namespace
}  // namespace shardfit::ops::test
