#include "model/mlp.h"

namespace shardfit {
namespace {

class MlpRunner : public BranchRunner {
 public:
  explicit MlpRunner(const MlpSpec& spec) : activation_(spec.activation) {}

  void project(const BranchWork& work, const Tensor& normed) const override {
    work.forward(work[MlpSpec::kProjected], normed, MlpSpec::kIn);
    work.show(MlpSpec::kProjected);
  }

  void output(const BranchWork& work, const Tensor& y, ops::Into into) const override {
    const Tensor activated = work[MlpSpec::kActivated];
    ops::activate(activated, work[MlpSpec::kProjected], activation_);
    work.show(MlpSpec::kActivated);
    work.forward(y, activated, MlpSpec::kOut, into);
  }

  void output_backward(const BranchWork& work, const Tensor& d_y) const override {
    const Tensor activated = work[MlpSpec::kActivated];
    const Projector::Backward through = work.backward(d_y, MlpSpec::kOut);
    through.input_gradient(activated);
    // After this kProjected holds its gradient, and `activated` its own value.
    ops::activate_backward(work[MlpSpec::kProjected], activated, activation_);
    work.show(MlpSpec::kProjected);
    work.catch_up(activated, MlpSpec::kOut);
    through.add_weight_gradients(activated);
  }

  void project_backward(const BranchWork& work, const Tensor& normed, const Tensor& d_normed) const override {
    const Projector::Backward through = work.backward(work[MlpSpec::kProjected], MlpSpec::kIn);
    through.add_weight_gradients(normed);
    through.input_gradient(d_normed);
  }

 private:
  Activation activation_;
};

}  // namespace

std::unique_ptr<BranchRunner> make_mlp(const MlpSpec& spec) { return std::make_unique<MlpRunner>(spec); }

}  // namespace shardfit
