// A tile's picks are sorted once, by project(). The first group to run gathers a row for each pick, every group works
// on its own experts' rows in place, and the last sums the rows back into their tokens.
#include "model/experts.h"

#include <ATen/ops/from_blob.h>

#include "base/error.h"
#include "ops/experts.h"

namespace shardfit {
namespace {

using Mixture = ExpertsSpec;

ops::Routing routing_of(const BranchWork& work) {
  return {work[Mixture::kScores], work[Mixture::kPicks], work[Mixture::kRows], work[Mixture::kTokens].view({-1}),
          work[Mixture::kStarts]};
}

// One group's part of a stack, with its biases and its adapter, on the sorted rows of one tile.
class GroupedLinear {
 public:
  GroupedLinear(const BranchWork& work, const Mixture& spec, WeightId id, Tensor starts)
      : work_(work),
        spec_(spec),
        stack_(work.weight(id)),
        bias_(spec.bias ? work.weight(id == Mixture::kIn ? Mixture::kInBias : Mixture::kOutBias) : Weight()),
        weighs_bias_(id == Mixture::kOut),
        starts_(std::move(starts)) {}

  bool is_trained() const { return stack_.gradient.defined() || stack_.adapter.a.defined(); }

  void forward(const Tensor& y, const Tensor& x) const {
    ops::grouped_matmul(y, x, matrices().mT(), starts_, ops::Into::kReplace);
    if (spec_.bias) ops::grouped_matmul(y, bias_input(), bias_.value.unsqueeze(1), starts_, ops::Into::kAdd);
    if (const StackAdapter& adapter = stack_.adapter; adapter.a.defined()) {
      ops::grouped_matmul(y, narrowed(x), adapter.b.mT(), starts_, ops::Into::kAdd, adapter.scale);
    }
  }

  void input_gradient(const Tensor& d_x, const Tensor& d_y) const {
    ops::grouped_matmul(d_x, d_y, matrices(), starts_, ops::Into::kReplace);
    if (const StackAdapter& adapter = stack_.adapter; adapter.a.defined()) {
      ops::grouped_matmul(narrow(kStackNarrowGradient), d_y, adapter.b, starts_, ops::Into::kReplace, adapter.scale);
      ops::grouped_matmul(d_x, narrow(kStackNarrowGradient), adapter.a, starts_, ops::Into::kAdd);
    }
  }

  // After input_gradient(), and before that of another stack. x is read only if is_trained().
  void add_weight_gradients(const Tensor& d_y, const Tensor& x) const {
    const ops::Into into = work_.into_gradients;
    if (stack_.gradient.defined()) {
      ops::grouped_weight_gradient(stack_.gradient, spec_.transposed ? x : d_y, spec_.transposed ? d_y : x, starts_,
                                   into);
    }
    if (bias_.gradient.defined()) {
      ops::grouped_weight_gradient(bias_.gradient.unsqueeze(1), bias_input(), d_y, starts_, ops::Into::kAdd);
    }
    if (const StackAdapter& adapter = stack_.adapter; adapter.a.defined()) {
      ops::grouped_weight_gradient(adapter.d_a, narrow(kStackNarrowGradient), x, starts_, into);
      ops::grouped_weight_gradient(adapter.d_b, d_y, narrowed(x), starts_, into, adapter.scale);
    }
  }

  // d_row_weights[R] += what the bias gives them.
  void add_row_weight_gradient(const Tensor& d_row_weights, const Tensor& d_y) const {
    if (!spec_.bias) return;
    ops::grouped_matmul(d_row_weights.unsqueeze(1), d_y, bias_.value.unsqueeze(2), starts_, ops::Into::kAdd);
  }

 private:
  Tensor matrices() const { return spec_.transposed ? stack_.value.mT() : stack_.value; }  // [G, out, in]

  // A bias is a matrix of one input. That is 1 or, since the activation has been weighed already, the row's weight.
  Tensor bias_input() const {
    const Tensor column = work_[Mixture::kBiasInput];
    weighs_bias_ ? column.copy_(work_[Mixture::kRowWeights]) : column.fill_(1);
    return column.view({-1, 1});
  }

  Tensor narrow(BufferId id) const {
    return matrix_at(work_.flat(id), 0, work_.tokens() * spec_.rule.picks, stack_.adapter.a.size(1));
  }

  // x A', which is cheaper to make again than to keep.
  Tensor narrowed(const Tensor& x) const {
    Tensor result = narrow(kStackNarrow);
    ops::grouped_matmul(result, x, stack_.adapter.a.mT(), starts_, ops::Into::kReplace);
    return result;
  }

  const BranchWork& work_;
  const Mixture& spec_;
  const Weight& stack_;
  Weight bias_;
  bool weighs_bias_;
  Tensor starts_;
};

class ExpertsRunner : public BranchRunner {
 public:
  explicit ExpertsRunner(const Mixture& spec) : spec_(spec) {}

  void prepare(const ModelContext& context) const override {
    if (spec_.preference.empty()) return;
    SHARDFIT_ASSERT(std::ssize(spec_.preferences) == spec_.count);
    std::vector<float> values = spec_.preferences;
    preferences(context).copy_(at::from_blob(values.data(), {spec_.count}, at::kFloat));
  }

  // ---- The router and the shared expert

  void project(const BranchWork& work, const Tensor& normed) const override {
    const ops::Routing routing = routing_of(work);
    const Tensor weights = work[Mixture::kPickWeights];
    work.forward(routing.scores, normed, Mixture::kRouter);
    work.show(Mixture::kScores);
    ops::route(routing, weights, spec_.preference.empty() ? Tensor() : preferences(work.call.context), spec_.rule);
    ops::sort_picks(routing, of_rows(work, Mixture::kRowWeights), weights);
    ops::convert(work[Mixture::kInput], normed);
    if (spec_.shared.empty()) return;
    work.forward(work[Mixture::kSharedProjected], normed, Mixture::kSharedIn);
    work.show(Mixture::kSharedProjected);
    if (spec_.shared_gate.empty()) return;
    work.forward(work[Mixture::kSharedWeight], normed, Mixture::kSharedGate);
    work[Mixture::kSharedWeight].sigmoid_();
  }

  void output(const BranchWork& work, const Tensor& y, ops::Into into) const override {
    SHARDFIT_ASSERT(into == ops::Into::kAdd);
    if (spec_.shared.empty()) return;
    const Tensor activated = work[Mixture::kSharedActivated];
    const Tensor projected = work[Mixture::kSharedProjected];
    if (spec_.shared_gate.empty()) {
      ops::activate(activated, projected, Activation::kSilu);
    } else {
      ops::activate_experts(activated, projected, of_rows(work, Mixture::kSharedWeight), {}, {});
    }
    work.forward(y, activated, Mixture::kSharedOut, into);
  }

  void output_backward(const BranchWork& work, const Tensor& d_y) const override {
    if (spec_.shared.empty()) return;
    const Tensor activated = work[Mixture::kSharedActivated];
    const Tensor projected = work[Mixture::kSharedProjected];
    const Projector::Backward through = work.backward(d_y, Mixture::kSharedOut);
    through.input_gradient(activated);
    // After this `projected` holds its gradient, and `activated` its own value.
    if (spec_.shared_gate.empty()) {
      ops::activate_backward(projected, activated, Activation::kSilu);
    } else {
      ops::activate_experts_backward(projected, activated, of_rows(work, Mixture::kSharedWeightGradient),
                                     of_rows(work, Mixture::kSharedWeight), {}, {});
    }
    work.show(Mixture::kSharedProjected);
    work.catch_up(activated, Mixture::kSharedOut);
    through.add_weight_gradients(activated);
  }

  void project_backward(const BranchWork& work, const Tensor& normed, const Tensor& d_normed) const override {
    const auto take_back = [&](const Tensor& d_y, LinearId id, ops::Into into) {
      const Projector::Backward through = work.backward(d_y, id);
      through.add_weight_gradients(normed);
      through.input_gradient(d_normed, into);
    };
    const ops::Routing routing = routing_of(work);
    const RouterTally* tally = work.call.context.routers;
    const Tensor d_logits = work[Mixture::kLogitGradient];
    ops::route_backward(d_logits, of_rows(work, Mixture::kRowWeightGradient),
                        tally != nullptr ? tally->d_scores : Tensor(), routing, spec_.rule);
    take_back(d_logits, Mixture::kRouter, ops::Into::kReplace);
    if (!spec_.shared.empty()) take_back(work[Mixture::kSharedProjected], Mixture::kSharedIn, ops::Into::kAdd);
    if (!spec_.shared_gate.empty()) {
      const Tensor open = work[Mixture::kSharedWeight];
      const Tensor d_open = work[Mixture::kSharedWeightGradient].mul_(open);
      const Tensor d_logit = matrix_at(work.flat(Mixture::kLogitGradient), 0, work.tokens(), 1);
      take_back(d_logit.copy_(d_open.addcmul_(d_open, open, -1)), Mixture::kSharedGate, ops::Into::kAdd);
    }
    ops::combine_picks(d_normed, sorted(work, Mixture::kSortedGradient), routing);
  }

  // ---- A group of experts

  void forward_part(const BranchWork& work, const Tensor& y) const override {
    const ops::Routing routing = routing_of(work);
    const Tensor starts = starts_of(work);
    const Tensor rows = sorted(work, Mixture::kSorted);
    const Tensor projected = sorted(work, Mixture::kProjected);
    const Tensor activated = sorted(work, Mixture::kActivated);
    if (work.call.part == 1) {
      count(work.call, routing);
      ops::copy_rows(rows, {}, work[Mixture::kInput], routing.tokens);
    }
    GroupedLinear(work, spec_, Mixture::kIn, starts).forward(projected, rows);
    ops::activate_experts(activated, projected, of_rows(work, Mixture::kRowWeights), starts, spec_.gate);
    GroupedLinear(work, spec_, Mixture::kOut, starts).forward(rows, activated);
    if (is_last(work.call)) ops::combine_picks(y, rows, routing);
  }

  void backward_part(const BranchWork& work, const Tensor& d_y) const override {
    const Tensor starts = starts_of(work);
    const GroupedLinear in(work, spec_, Mixture::kIn, starts);
    const GroupedLinear out(work, spec_, Mixture::kOut, starts);
    const Tensor rows = sorted(work, Mixture::kSorted);
    const Tensor d_rows = sorted(work, Mixture::kSortedGradient);
    const Tensor projected = sorted(work, Mixture::kProjected);
    const Tensor activated = sorted(work, Mixture::kActivated);
    const Tensor d_row_weights = of_rows(work, Mixture::kRowWeightGradient);
    if (is_last(work.call)) {
      const Tensor tokens = of_rows(work, Mixture::kTokens);
      ops::copy_rows(d_rows, {}, d_y, tokens);
      if (in.is_trained() || !work.call.kept()) ops::copy_rows(rows, {}, work[Mixture::kInput], tokens);
    }
    if (!work.call.kept()) in.forward(projected, rows);
    out.input_gradient(activated, d_rows);
    // After this `projected` holds its gradient, and `activated` its own value.
    ops::activate_experts_backward(projected, activated, d_row_weights, of_rows(work, Mixture::kRowWeights), starts,
                                   spec_.gate);
    out.add_row_weight_gradient(d_row_weights, d_rows);
    out.add_weight_gradients(d_rows, activated);
    in.input_gradient(d_rows, projected);
    in.add_weight_gradients(projected, rows);
  }

 private:
  static bool is_last(const LayerCall& call) { return call.part + 1 == call.layout().block.parts; }
  static Tensor of_rows(const BranchWork& work, BufferId id) { return work[id].view({-1}); }
  Tensor sorted(const BranchWork& work, BufferId id) const {
    return work[id].view({work.tokens() * spec_.rule.picks, -1});
  }

  Tensor starts_of(const BranchWork& work) const {
    const int64_t first = (work.call.part - 1) * spec_.group_size(work.call.context.spec.hidden);
    return work[Mixture::kStarts].narrow(0, first, work.weight(Mixture::kIn).value.size(0) + 1);
  }

  Tensor preferences(const ModelContext& context) const {
    return context.memory.buffer(Mixture::kPreferenceBuffer, at::kFloat)
        .narrow(0, spec_.layer * spec_.count, spec_.count);
  }

  static void count(const LayerCall& call, const ops::Routing& routing) {
    const RouterTally* tally = call.context.routers;
    if (tally == nullptr || !tally->counting) return;
    tally->picks[call.layer].add_(routing.starts.diff());
    if (tally->d_scores.defined()) tally->scores.add_(routing.scores.sum(0));
  }

  const Mixture& spec_;
};

}  // namespace

std::unique_ptr<BranchRunner> make_experts(const ExpertsSpec& spec) { return std::make_unique<ExpertsRunner>(spec); }

}  // namespace shardfit
