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

// The heads fill a part of a thread's pack, a part of a team, a whole warp, and more than one. The last two turn in
// part.
TEST_P(TwoInOne, HeadNormsWithTheRotationAgreeWithAutograd) {
  constexpr int64_t kQueries = 3, kKeys = 2, kHeads = kQueries + 2 * kKeys;
  constexpr double kEpsilon = 0.05;  // Large enough to show.
  const std::vector<std::array<int64_t, 3>> cases{{0, 8, 8},     {1, 2, 2},     {5, 22, 22},
                                                  {70, 80, 80},  {9, 128, 128}, {3, 256, 256},
                                                  {2, 520, 520}, {5, 256, 64},  {4, 22, 6}};
  for (const auto& sizes : cases) {
    const int64_t tokens = sizes[0], d = sizes[1], r = sizes[2];
    SCOPED_TRACE(testing::Message() << tokens << " tokens, heads of " << d);
    const NormKind kind = tokens % 2 == 0 ? NormKind::kRms : NormKind::kRmsPlusOne;
    const Tensor qkv = random({tokens, kHeads * d}), d_y = random({tokens, kHeads * d}), weights = random({2, d});
    const Tensor angles = at::randn({9, r / 2}) * 3, table = at::cat({angles.cos(), angles.sin()}, 1);
    const Tensor positions = at::randint(9, {tokens}, at::kInt), start = at::randn({2, d});
    const Tensors turn = table.index_select(0, positions).to(at::kDouble).unsqueeze(1).split(r / 2, 2);

    const Tensor x = leaf(qkv), exact_weights = leaf(weights);
    Tensors parts = x.view({tokens, kHeads, d}).split_with_sizes({kQueries, kKeys, kKeys}, 1);
    for (const int i : {0, 1}) {
      const Tensor gain = exact_weights[i] + (kind == NormKind::kRmsPlusOne ? 1 : 0);
      const Tensors half = (parts[i] / (parts[i].square().mean(2, true) + kEpsilon).sqrt() * gain)
                               .split_with_sizes({r / 2, r / 2, d - r}, 2);
      parts[i] = at::cat({half[0] * turn[0] - half[1] * turn[1], half[1] * turn[0] + half[0] * turn[1], half[2]}, 2);
    }
    const Tensor y = at::cat(parts, 1).view({tokens, kHeads * d});
    y.backward(d_y.to(at::kDouble));

    // The weights' gradients are compared in the compute type, since two forms round d_y after they rotate it.
    const auto run = [&] {
      const HeadNorms norms{kQueries, kKeys, {kind, kEpsilon, place(weights[0])}, {kind, kEpsilon, place(weights[1])}};
      const Tensor raw = garbage({tokens, (kQueries + kKeys) * d}), d_weights = place(start), of_key = place(start[1]);
      Tensors results{place(qkv), place(d_y), place(d_y), place(d_y)};
      norm_and_rotate(results[0], raw, norms, place(table), place(positions));
      EXPECT_TRUE(raw.cpu().equal(qkv.narrow(1, 0, raw.size(1))));
      norm_and_rotate_backward(results[1], d_weights[0], d_weights[1], raw, norms, place(table), place(positions));
      norm_and_rotate_backward(results[2], {}, {}, raw, norms, place(table), place(positions));
      norm_and_rotate_backward(results[3], {}, of_key, raw, norms, place(table), place(positions));
      EXPECT_TRUE(of_key.equal(d_weights[1]));
      results.push_back(d_weights.to(type()));
      return results;
    };
    expect_results(run, {y, x.grad(), x.grad(), x.grad(), exact_weights.grad() + start}, {.of_largest = 1});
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
