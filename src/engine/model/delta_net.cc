#include "model/delta_net.h"

#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "ops/gates.h"

namespace shardfit {
namespace {

class DeltaNetRunner : public BranchRunner {
  using Spec = DeltaNetSpec;

 public:
  explicit DeltaNetRunner(const Spec& spec) : shape_(spec.shape) {}

  void project(const BranchWork& work, const Tensor& normed) const override {
    work.forward(work[Spec::kProjected], normed, Spec::kIn);
    work.show(Spec::kProjected);
  }

  void mix(const BranchWork& work) const override {
    ops::delta_rule(work[Spec::kRead], convolved(work, work.pass.rows), gates(work), work.pass.rows, shape_);
    work.show(Spec::kRead);
  }

  void mix_cached(const BranchWork& work, const CachedRow& row) const override {
    const Tensor states = work.cached(Spec::kStates, row.slot).view({-1, shape_.key_dim, shape_.value_dim});
    const Tensor history = work.cached(Spec::kHistory, row.slot).view({-1, shape_.channels()});
    if (row.tokens.begin == 0) {
      states.zero_();
      history.zero_();
    }
    const ops::PackedRows alone{.bounds = {0, static_cast<int32_t>(work.tokens())}};
    ops::delta_rule(work[Spec::kRead], convolved(work, alone, history), gates(work), alone, shape_, states);
  }

  void output(const BranchWork& work, const Tensor& y, ops::Into into) const override {
    ops::gated_norm(work[Spec::kGated], work[Spec::kRead], output_gate(work), work.norm(Spec::kNorm).weights);
    work.forward(y, work[Spec::kGated], Spec::kOut, into);
  }

  void output_backward(const BranchWork& work, const Tensor& d_y) const override {
    const Tensor gated = work[Spec::kGated];
    const NormLayer& norm = work.norm(Spec::kNorm);
    const Projector::Backward through = work.backward(d_y, Spec::kOut);
    through.input_gradient(gated);
    // After this kRead and the gate hold their gradients, and `gated` its own value.
    ops::gated_norm_backward(work[Spec::kRead], output_gate(work), norm.d_weight, gated, norm.weights);
    work.show(Spec::kRead);
    through.add_weight_gradients(gated);
  }

  // The convolution is cheaper to make again than to keep.
  void mix_backward(const BranchWork& work) const override {
    const Tensor qkv = convolved(work, work.pass.rows);
    ops::delta_rule_backward(qkv, gates(work), work.weight(Spec::kLogRates).gradient,
                             work.weight(Spec::kBiases).gradient, work[Spec::kRead], work.pass.rows, shape_);
    const Weight& taps = work.weight(Spec::kTaps);
    ops::convolve_backward(raw_qkv(work), as_matrix(taps.gradient), qkv, as_matrix(taps.value), work.pass.rows);
  }

  void project_backward(const BranchWork& work, const Tensor& normed, const Tensor& d_normed) const override {
    work.show(Spec::kProjected);
    const Projector::Backward through = work.backward(work[Spec::kProjected], Spec::kIn);
    through.add_weight_gradients(normed);
    through.input_gradient(d_normed);
  }

 private:
  // The columns of the projection: q, k and v; z; b and a.
  Tensor raw_qkv(const BranchWork& work) const { return work[Spec::kProjected].narrow(1, 0, shape_.channels()); }
  Tensor output_gate(const BranchWork& work) const {
    return work[Spec::kProjected].narrow(1, shape_.channels(), shape_.values_width());
  }
  ops::DeltaGates gates(const BranchWork& work) const {
    return {work[Spec::kProjected].slice(1, -2 * shape_.value_heads), work.weight(Spec::kLogRates).value,
            work.weight(Spec::kBiases).value};
  }

  static Tensor as_matrix(const Tensor& taps) { return taps.defined() ? taps.squeeze(1) : taps; }

  Tensor convolved(const BranchWork& work, const ops::PackedRows& rows, const Tensor& history = {}) const {
    Tensor qkv = work[Spec::kConvolved];
    ops::convolve(qkv, raw_qkv(work), as_matrix(work.weight(Spec::kTaps).value), rows, history);
    return qkv;
  }

  DeltaShape shape_;
};

}  // namespace

std::unique_ptr<BranchRunner> make_delta_net(const DeltaNetSpec& spec) {
  return std::make_unique<DeltaNetRunner>(spec);
}

}  // namespace shardfit
