#include "model/decoder.h"

#include <optional>
#include <stdexcept>

#include "model/attention.h"
#include "model/delta_net.h"
#include "model/experts.h"
#include "model/mlp.h"
#include "plan/buffers.h"

namespace shardfit {
namespace {

using ops::Into;

std::unique_ptr<BranchRunner> make_runner(const BranchKind& kind, const RotaryTables& rotary) {
  if (const auto* attention = kind.as<AttentionSpec>()) return make_attention(*attention, rotary);
  if (const auto* delta_net = kind.as<DeltaNetSpec>()) return make_delta_net(*delta_net);
  if (const auto* mlp = kind.as<MlpSpec>()) return make_mlp(*mlp);
  if (const auto* experts = kind.as<ExpertsSpec>()) return make_experts(*experts);
  throw std::logic_error("a kind of block has no runner");
}

// ---- Into and out of a branch, for one tile. x, y and their gradients are the whole pass's.

const NormLayer* find_norm(const BranchWork& work, NormId id) {
  const auto found = work.weights().norms.find(id);
  return found == work.weights().norms.end() ? nullptr : &found->second;
}

Tensor before_exit_norm(const BranchWork& work) {
  return work.of_tile(work.whole_pass()[kBeforeExitNorms].view({2, work.pass.tokens, -1})[static_cast<int>(work.side)]);
}

ops::Dropout exit_dropout(const BranchWork& work) {
  return work.dropout(work.branch().dropout, work.side == Side::kMixer ? Site::kMixerOut : Site::kFeedForwardOut);
}

// Returns the norm of x, as scratch. Starts y, unless it is undefined, as the residual that the branch adds to.
Tensor enter(const BranchWork& work, const Tensor& x, const Tensor& y) {
  const NormLayer* norm = find_norm(work, kEntryNorm);
  const double factor = work.branch().normed_residual;
  Tensor normed = norm == nullptr ? work.of_tile(x) : work[kNormed];
  if (norm != nullptr && y.defined() && factor == 0) {
    ops::norm_and_copy(normed, work.of_tile(y), work.of_tile(x), norm->weights);
    return normed;
  }
  if (norm != nullptr) ops::norm(normed, work.of_tile(x), norm->weights);
  if (y.defined()) ops::convert(work.of_tile(y), normed);
  if (y.defined() && factor > 0) work.of_tile(y).mul_(factor);
  return normed;
}

// d_x is the gradient of the residual.
void enter_backward(const BranchRunner& runner, const BranchWork& work, const Tensor& x, const Tensor& d_x) {
  const bool trained = work.call.layout().units[0].is_trained();
  const Tensor d_normed = work[kNormedGradient];
  const Tensor d_residual = work.of_tile(d_x);
  runner.project_backward(work, trained ? enter(work, x, {}) : Tensor(), d_normed);
  if (const double factor = work.branch().normed_residual; factor > 0) {
    d_normed.add_(d_residual, factor);
    d_residual.zero_();
  }
  if (const NormLayer* norm = find_norm(work, kEntryNorm)) {
    norm->backward(d_residual, d_normed, work.of_tile(x));
  } else {
    d_residual.add_(d_normed);
  }
}

// Adds the branch's result to y.
void leave(const BranchRunner& runner, const BranchWork& work, const Tensor& y) {
  const NormLayer* norm = find_norm(work, kExitNorm);
  const ops::Dropout dropout = exit_dropout(work);
  const double scale = work.branch().scale;
  if (norm == nullptr && !dropout.active() && scale == 1) return runner.output(work, work.of_tile(y), Into::kAdd);
  const Tensor output = work[kBranchOutput];
  runner.output(work, norm != nullptr ? before_exit_norm(work) : output, Into::kReplace);
  if (norm != nullptr) ops::norm(output, before_exit_norm(work), norm->weights);
  if (scale != 1) output.mul_(scale);
  if (dropout.active()) {
    ops::dropout(work.of_tile(y), output, dropout, Into::kAdd);
  } else {
    work.of_tile(y).add_(output);
  }
}

void leave_backward(const BranchRunner& runner, const BranchWork& work, const Tensor& d_y) {
  const NormLayer* norm = find_norm(work, kExitNorm);
  const ops::Dropout dropout = exit_dropout(work);
  const double scale = work.branch().scale;
  Tensor d_output = work.of_tile(d_y);
  if (dropout.active() || scale != 1) {
    const Tensor changed = work[norm != nullptr ? kNormed : kBranchOutput];
    dropout.active() ? ops::dropout(changed, d_output, dropout, Into::kReplace) : ops::convert(changed, d_output);
    d_output = scale == 1 ? changed : changed.mul_(scale);
  }
  if (norm == nullptr) return runner.output_backward(work, d_output);
  const Tensor d_before_norm = work[kBranchOutput].zero_();
  norm->backward(d_before_norm, d_output, before_exit_norm(work));
  runner.output_backward(work, d_before_norm);
}

// ---- One pass through one step of a layer

class PassRunner {
 public:
  // `mixing` is the mixer's work on the whole pass. x and y are the pass's.
  PassRunner(const BranchRunner& mixer, const BranchRunner& feed_forward, const BranchWork& mixing, Tensor x, Tensor y)
      : mixer_(mixer), feed_forward_(feed_forward), mixing_(mixing), x_(std::move(x)), y_(std::move(y)) {}

  void forward() const {
    if (mixing_.call.part > 0) {
      for (const BranchWork& work : tiles(Side::kFeedForward)) feed_forward_.forward_part(work, work.of_tile(y_));
      return;
    }
    mix(mixing_.call);
    for (const BranchWork& work : tiles(Side::kFeedForward)) {
      feed_forward_.project(work, enter(work, residual_, y_));
      leave(feed_forward_, work, y_);
    }
  }

  // Before the backward of a layer of several parts.
  void recompute() const {
    mix(mixing_.call);
    for (const BranchWork& work : tiles(Side::kFeedForward)) project_again(work);
  }

  void backward() const {
    const LayerCall& call = mixing_.call;
    if (call.part > 0) {
      for (const BranchWork& work : tiles(Side::kFeedForward)) feed_forward_.backward_part(work, work.of_tile(y_));
      return;
    }
    const bool recomputes = !call.kept() && call.layout().block.parts == 1;
    std::optional<LayerCall> copy;
    if (call.watch != nullptr) copy.emplace(call).watch = nullptr;
    const LayerCall& unwatched = copy ? *copy : call;  // The diagnosis has seen the forward.
    if (recomputes) mix(unwatched);
    for (const BranchWork& work : tiles(Side::kFeedForward)) {
      if (recomputes) project_again({unwatched, work.side, work.pass, work.pass_index, work.tile});
      leave_backward(feed_forward_, work, y_);
      enter_backward(feed_forward_, work, residual_, y_);
    }
    for (const BranchWork& work : tiles(Side::kMixer)) leave_backward(mixer_, work, y_);
    mixer_.mix_backward(mixing_);
    for (const BranchWork& work : tiles(Side::kMixer)) enter_backward(mixer_, work, x_, y_);
  }

 private:
  std::vector<BranchWork> tiles(Side side) const { return tiles(side, mixing_.call); }
  std::vector<BranchWork> tiles(Side side, const LayerCall& call) const {
    std::vector<BranchWork> all;
    for (const Range tile : chunks_of(mixing_.tile, call.context.limits.tile())) {
      all.push_back(
          {call, side, mixing_.pass, mixing_.pass_index, tile, all.empty() ? mixing_.into_gradients : Into::kAdd});
    }
    return all;
  }

  // The mixer's branch, from x to the residual.
  void mix(const LayerCall& call) const {
    const std::vector<BranchWork> works = tiles(Side::kMixer, call);
    const Batch::Pass& pass = mixing_.pass;
    for (const BranchWork& work : works) mixer_.project(work, enter(work, x_, residual_));
    if (pass.cached.empty()) mixer_.mix(works.front().whole_pass());
    for (std::size_t row = 0; row < pass.cached.size(); ++row) {
      mixer_.mix_cached(works.front().on({pass.rows.bounds[row], pass.rows.bounds[row + 1]}), pass.cached[row]);
    }
    for (const BranchWork& work : works) {
      leave(mixer_, work, residual_);
      work.show(kResidual);
    }
  }

  // The feed-forward again, short of its output unless a norm follows that.
  void project_again(const BranchWork& work) const {
    feed_forward_.project(work, enter(work, residual_, {}));
    if (find_norm(work, kExitNorm) != nullptr) feed_forward_.output(work, before_exit_norm(work), Into::kReplace);
  }

  const BranchRunner& mixer_;
  const BranchRunner& feed_forward_;
  BranchWork mixing_;
  Tensor x_;
  Tensor y_;
  Tensor residual_ = mixing_[kResidual];
};

}  // namespace

std::vector<LayerStep> forward_steps(const ModelLayout& layout, int64_t layer) {
  std::vector<LayerStep> steps;
  for (const Unit unit : layout.layers[layer].units) {
    steps.push_back({layer, static_cast<int>(steps.size()), LayerStep::Action::kForward, unit});
  }
  return steps;
}

std::vector<LayerStep> backward_steps(const ModelLayout& layout, int64_t layer) {
  const std::vector<Unit>& units = layout.layers[layer].units;
  std::vector<LayerStep> steps;
  if (units.size() > 1) steps.push_back({layer, 0, LayerStep::Action::kRecompute, units[0]});
  for (int part = static_cast<int>(units.size()) - 1; part >= 0; --part) {
    steps.push_back({layer, part, LayerStep::Action::kBackward, units[part]});
  }
  return steps;
}

Decoder::Decoder(const ModelContext& context) : context_(context), projector_(context), rotary_(context) {
  for (const BlockBuffer& buffer : context.layout.buffers) {
    const at::ScalarType other = buffer.element == ElementKind::kFloat ? at::kFloat : at::kInt;
    Tensor all = context.memory.buffer(buffer.name,
                                       buffer.element == ElementKind::kCompute ? scalar_type(context.compute) : other);
    if (context.spec.is_tower) {  // It has the end of a buffer that it shares with the decoder.
      const int64_t own =
          round_up(buffer.room(context.kept_layers, context.limits), kBufferAlignment / all.element_size());
      all = all.narrow(0, all.numel() - own, own);
    }
    buffers_.push_back(std::move(all));
  }
  for (const BlockSpec& block : context.spec.blocks) {
    runners_.push_back({make_runner(block.mixer.kind, rotary_), make_runner(block.feed_forward.kind, rotary_)});
  }
}

void Decoder::prepare() const {
  rotary_.fill();
  for (const auto& runners : runners_) {
    for (const std::unique_ptr<BranchRunner>& runner : runners) runner->prepare(context_);
  }
}

void Decoder::run(const LayerStep& step, const Batch& batch, const UnitTensors& unit, const Tensor& x, const Tensor& y,
                  const LayerWatch* watch) const {
  using enum LayerStep::Action;
  const LayerCall call{
      context_,
      buffers_,
      projector_,
      step.layer,
      step.part,
      step.action == kBackward,
      view_weights(context_.layout.layers[step.layer], step.layer, context_.spec.blocks[step.layer].norm_epsilon,
                   step.part, unit, !batch.passes.empty()),
      step.action == kRecompute ? nullptr : watch};
  const auto& [mixer, feed_forward] = runners_[step.layer];
  for (int64_t index = 0; index < std::ssize(batch.passes); ++index) {
    const Batch::Pass& pass = batch.passes[index];
    const Into into = unit.blank && index == 0 ? Into::kReplace : Into::kAdd;
    const PassRunner runner(*mixer, *feed_forward, {call, Side::kMixer, pass, index, {0, pass.tokens}, into},
                            pass.rows_of(x), pass.rows_of(y));
    if (step.action == kForward) runner.forward();
    if (step.action == kRecompute && !call.kept()) runner.recompute();
    if (step.action == kBackward) runner.backward();
  }
  if (call.watch != nullptr && step.part == (call.backward ? 0 : call.layout().block.parts - 1)) {
    (*watch)(kStationsOfALayer - 1, call.backward ? "the input" : "the output", y, 0);
  }
}

}  // namespace shardfit
