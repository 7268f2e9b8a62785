#include "arch/description.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

void describe_branch(const BranchSpec& branch, const Describer& to) {
  const int64_t hidden = to.hidden();
  if (!branch.norm.empty()) to.norm(kEntryNorm, branch.norm, hidden);
  branch.kind.describe(to);
  if (!branch.post_norm.empty()) to.norm(kExitNorm, branch.post_norm, hidden);
  to.whole().cost.streamed += 10.0 * static_cast<double>(hidden);  // Norms and residuals.
  to.whole().has_dropout |= branch.dropout > 0;
}

bool adds_directly(const BranchSpec& branch) {
  return branch.post_norm.empty() && branch.dropout == 0 && branch.scale == 1;
}

}  // namespace

int64_t TensorSpec::elements() const { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

TensorSlot::Piece Describer::tensor(TensorSpec tensor) const {
  const TensorSpec& added = whole_.tensors.emplace_back(std::move(tensor));
  return {static_cast<int>(whole_.tensors.size()) - 1, 0, added.elements()};
}

TensorSlot& Describer::add_slot(int id, std::vector<int64_t> shape, std::vector<TensorSlot::Piece> pieces) const {
  const Role role = whole_.tensors[pieces.at(0).tensor].role;
  return whole_.slots.emplace_back(TensorSlot{side_, id, role, std::move(shape), std::move(pieces)});
}

void Describer::linear(LinearId id, const std::vector<Module>& modules, int64_t inputs, bool bias) const {
  SHARDFIT_ASSERT(modules.size() == 1 || !block_.transposed);
  const auto stored = [&](int64_t out) {
    return block_.transposed ? std::vector{inputs, out} : std::vector{out, inputs};
  };
  std::vector<TensorSlot::Piece> matrices;
  std::vector<TensorSlot::Piece> biases;
  int64_t outputs = 0;
  for (const Module& module : modules) {
    matrices.push_back(tensor({module.name + ".weight", stored(module.outputs), Role::kMatrix, block_.transposed}));
    if (bias) biases.push_back(tensor({module.name + ".bias", {module.outputs}, Role::kBias}));
    outputs += module.outputs;
  }
  add_slot(static_cast<int>(id), stored(outputs), std::move(matrices));
  if (bias) add_slot(static_cast<int>(id), {outputs}, std::move(biases));
}

void Describer::norm(NormId id, const std::string& module, int64_t width, std::optional<NormKind> kind) const {
  const Role role = id == kEntryNorm ? Role::kNorm : id == kExitNorm ? Role::kPostNorm : Role::kInnerNorm;
  const NormKind own = kind.value_or(block_.norm);
  add_slot(static_cast<int>(id), {width}, {tensor({module + ".weight", {width}, role})}).norm = own;
  if (own != NormKind::kLayer) return;
  add_slot(static_cast<int>(id), {width}, {tensor({module + ".bias", {width}, Role::kNormBias})});
}

void Describer::weight(WeightId id, TensorSpec tensor) const {
  std::vector<int64_t> shape = tensor.shape;
  weight(id, std::move(shape), {this->tensor(std::move(tensor))});
}

void Describer::weight(WeightId id, std::vector<int64_t> shape, std::vector<TensorSlot::Piece> pieces, int part,
                       double share) const {
  TensorSlot& slot = add_slot(static_cast<int>(id), std::move(shape), std::move(pieces));
  SHARDFIT_ASSERT(slot.role == Role::kStack || slot.role == Role::kParameter || slot.role == Role::kConstant);
  SHARDFIT_ASSERT(part == 0 || side_ == Side::kFeedForward);
  slot.part = part;
  slot.share = share;
  whole_.parts = std::max(whole_.parts, part + 1);
}

void Describer::add(BufferUse use, BufferId id, const BufferSpec& buffer) const {
  SHARDFIT_ASSERT(use == BufferUse::kScratch || buffer.room.per_row == 0);
  DescribedBuffer& added = whole_.buffers.emplace_back(DescribedBuffer{buffer, use, side_, id});
  // A mixer's backward starts once its forward has been through whole rows.
  if (use == BufferUse::kSaved && side_ == Side::kMixer) added.extent = std::max(added.extent, Extent::kPass);
}

BlockDescription describe(const BlockSpec& block) {
  BlockDescription whole;
  const Describer mixer(block, Side::kMixer, whole);
  const Describer feed_forward(block, Side::kFeedForward, whole);
  const int64_t hidden = block.hidden;
  mixer.scratch(kNormed, {"normed", {hidden}});
  describe_branch(block.mixer, mixer);
  mixer.save(kResidual, {.name = "saved_residual", .room = {hidden}, .label = "the sum after attention"});
  describe_branch(block.feed_forward, feed_forward);
  mixer.scratch(kNormedGradient, {kBranchGradientBuffer, {hidden}});
  if (!block.mixer.post_norm.empty() || !block.feed_forward.post_norm.empty()) {
    mixer.save(kBeforeExitNorms, {"saved_branches", {2 * hidden}});
  }
  if (!adds_directly(block.mixer) || !adds_directly(block.feed_forward)) {
    mixer.scratch(kBranchOutput, {"branch_output", {hidden}});
  }

  // All passes go through one part before any goes through the next.
  SHARDFIT_ASSERT(whole.parts == 1 || adds_directly(block.feed_forward));
  for (DescribedBuffer& buffer : whole.buffers) {
    if (whole.parts > 1 && buffer.use == BufferUse::kSaved && buffer.side == Side::kMixer)
      buffer.extent = Extent::kSweep;
  }
  std::ranges::stable_sort(whole.slots, {}, &TensorSlot::role);
  return whole;
}

}  // namespace shardfit
