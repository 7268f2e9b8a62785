#include "doctor/op_checks.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>

#include "arch/family.h"

namespace shardfit {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

class OpChecks : public testing::TestWithParam<DType> {
 protected:
  static std::vector<std::string> failures(const ops::Form& form) {
    std::vector<std::string> found;
    for (const OpCheck& check : check_ops(at::kCPU, GetParam(), 0, Thoroughness::kShort, form)) {
      if (!check.passed()) found.push_back(check.op + ": " + check.failure);
    }
    return found;
  }
};

TEST_P(OpChecks, TheTunedFormPasses) { EXPECT_THAT(failures(dispatching_form()), IsEmpty()); }

// This is what a GPU falls back to, and it rounds more often than the reference.
TEST_P(OpChecks, ThePortableFormPassesInTheComputeType) {
  ops::use_portable_form_on_cpu(true);
  EXPECT_THAT(failures(dispatching_form()), IsEmpty());
  ops::use_portable_form_on_cpu(false);
}

TEST_P(OpChecks, EachFaultIsLaidAtItsOwnOp) {
  ops::Form form = dispatching_form();
  form.add_bias = [](const Tensor& x, const Tensor& bias) {  // Forgets a ragged tail.
    const int64_t whole = x.size(1) / 8 * 8;
    x.narrow(1, 0, whole).add_(bias.narrow(0, 0, whole));
  };
  form.rotary = [](const Tensor& qkv, const ops::RotaryShape& shape, const Tensor& table, const Tensor& positions,
                   bool /*inverse*/) { ops::rotary(qkv, shape, table, positions, false); };
  form.attention = [](const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const ops::PackedRows& rows,
                      const ops::AttentionShape& shape) {
    ops::AttentionShape wider = shape;
    if (wider.window > 0) ++wider.window;
    ops::attention(out, log_sums, qkv, rows, wider);
  };
  form.add_rows = [](const Tensor&, const Tensor&, const Tensor&, const Tensor&) {
    throw std::runtime_error("no kernel");
  };
  form.soft_cap = [](const Tensor& x, double cap) {
    ops::soft_cap(x, cap);
    x.view(-1).narrow(0, 5, 1).fill_(std::numeric_limits<double>::quiet_NaN());
  };
  form.adamw = [](const Tensor& weights, const Tensor& first, const Tensor& second, const Tensor& gradient,
                  const ops::AdamStep& step) {
    ops::AdamStep undecayed = step;
    undecayed.weight_decay = 0;
    ops::adamw(weights, first, second, gradient, undecayed);
  };
  // The backward is checked on the results of the same form's forward.
  EXPECT_THAT(failures(form), ElementsAre(StartsWith("add_bias: result 1 at 37 x 131 is off by"), StartsWith("rotary:"),
                                          StartsWith("attention:"), StartsWith("attention_backward:"),
                                          "add_rows: no kernel", HasSubstr("is not finite"), StartsWith("adamw:")));
}

TEST(OpChecksOfAJob, AFaultCountsOnlyInAVariantThatTheJobUses) {
  ops::Form form = dispatching_form();
  form.attention = [](const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const ops::PackedRows& rows,
                      const ops::AttentionShape& shape) {
    if (shape.window > 0 || shape.score_cap > 0 || shape.dropout.active() || !rows.prefixes.empty() ||
        shape.head_dim != 32) {
      throw std::runtime_error("no kernel");
    }
    ops::attention(out, log_sums, qkv, rows, shape);
  };
  form.activate = [](const Tensor& y, const Tensor& x, Activation /*f*/) { ops::activate(y, x, Activation::kSilu); };
  form.soft_cap = [](const Tensor& /*x*/, double /*cap*/) {};
  form.dropout = [](const Tensor&, const Tensor&, const ops::Dropout&, ops::Into) {};
  const auto failing = [&](const std::function<void(ModelSpec&, Tuning&)>& change, bool trains = true) {
    ModelSpec spec{.layers = 2};
    repeat_block(spec, {"norm", AttentionSpec{.heads = 4, .kv_heads = 4, .head_dim = 32, .qkv = {"qkv"}}},
                 {"norm", MlpSpec{.in = {"in"}}});
    Tuning tuning;
    change(spec, tuning);
    const auto gradient = trains ? std::optional(DType::kFloat32) : std::nullopt;
    std::vector<std::string> failed;
    for (const OpCheck& check : check_ops_of({spec, tuning, DType::kFloat32, gradient}, at::kCPU, 0, form)) {
      if (!check.passed()) failed.push_back(check.op);
    }
    return failed;
  };
  static constexpr auto last = [](ModelSpec& spec) { return branches_of<AttentionSpec>(spec).back(); };
  const auto both_attentions = ElementsAre("attention", "attention_backward");
  EXPECT_THAT(failing([](ModelSpec&, Tuning&) {}), IsEmpty());
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->window = 4096; }), both_attentions);
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->score_cap = 50; }), both_attentions);
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->prefix = true; }), both_attentions);
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->dropout = 0.1; }), both_attentions);
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->dropout = 0.1; }, false), IsEmpty());
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { last(spec)->head_dim = 64; }, false), ElementsAre("attention"));
  EXPECT_THAT(
      failing([](ModelSpec& spec, Tuning&) { branches_of<MlpSpec>(spec).back()->activation = Activation::kGeluTanh; }),
      ElementsAre("activate"));
  EXPECT_THAT(failing([](ModelSpec& spec, Tuning&) { spec.logit_cap = 30; }), ElementsAre("soft_cap"));
  EXPECT_THAT(failing([](ModelSpec&, Tuning& tuning) { tuning.dropout = 0.1; }), ElementsAre("dropout"));
}

INSTANTIATE_TEST_SUITE_P(, OpChecks, testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16),
                         [](const auto& info) { return std::string(name_of(info.param)); });

}  // namespace
}  // namespace shardfit
