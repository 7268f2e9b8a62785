#include "model/branch.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {
namespace {

// Among the block's buffers.
int index_of(const BranchWork& work, BufferId id) {
  const std::vector<DescribedBuffer>& buffers = work.call.layout().block.buffers;
  const auto found = std::ranges::find_if(buffers, [&](const DescribedBuffer& buffer) {
    return buffer.id == id && (buffer.side == work.side || id < BufferId{0});
  });
  SHARDFIT_ASSERT(found != buffers.end());
  return static_cast<int>(found - buffers.begin());
}

AdapterPass adapters_of(const BranchWork& work, const Linear& linear) {
  if (linear.adapters.empty()) return {};
  const int64_t tokens = work.pass.tokens;
  const Tensor all = work.whole_pass()[kAdapterInputs].view({-1});
  return {work.of_tile(work.pass.dropout_keys),
          work.of_tile(matrix_at(all, tokens * linear.ranks_before, tokens, linear.a.size(0)))};
}

}  // namespace

const BranchSpec& BranchWork::branch() const {
  const BlockSpec& block = call.context.spec.blocks[call.layer];
  return side == Side::kMixer ? block.mixer : block.feed_forward;
}

Tensor BranchWork::of_tile(const Tensor& of_pass) const {
  return !of_pass.defined() || tokens() == pass.tokens ? of_pass : slice(of_pass, tile);
}

ops::Dropout BranchWork::dropout(double probability, Site site) const {
  return {probability, of_tile(pass.dropout_keys), site_of(call.layer, site)};
}

void BranchWork::forward(const Tensor& y, const Tensor& x, LinearId id, ops::Into into) const {
  const Linear& linear = weights().linears.at(id);
  call.projector.forward(y, x, linear, into, adapters_of(*this, linear));
}

Projector::Backward BranchWork::backward(const Tensor& d_y, LinearId id) const {
  const Linear& linear = weights().linears.at(id);
  return call.projector.backward(d_y, linear, adapters_of(*this, linear), into_gradients);
}

void BranchWork::catch_up(const Tensor& x, LinearId id) const {
  if (call.kept() || !branch().post_norm.empty()) return;
  const Linear& linear = weights().linears.at(id);
  call.projector.fill_narrow(x, linear, adapters_of(*this, linear));
}

Tensor BranchWork::operator[](BufferId id) const {
  const ModelContext& context = call.context;
  const int index = index_of(*this, id);
  const DescribedBuffer& own = call.layout().block.buffers[index];
  const int buffer = call.layout().buffers[index];
  int64_t offset = 0;
  Extent extent = own.extent;
  if (own.use == BufferUse::kSaved) {
    const int64_t layers_before = call.kept() ? context.spec.layers - 1 - call.layer : context.kept_layers;
    offset = context.layout.buffers[buffer].kept(layers_before, context.limits);
    if (call.kept()) extent = Extent::kSweep;
  }
  const int64_t first = extent == Extent::kTile   ? 0
                        : extent == Extent::kPass ? tile.begin
                                                  : pass.first_token + tile.begin;
  const auto [width, fixed, per_row] = own.room;
  if (width > 0) return matrix_at(call.buffers[buffer], offset + first * width, tokens(), width);
  if (extent == Extent::kSweep) offset += fixed * tile_ordinal(pass_index, first, context.limits);
  return call.buffers[buffer].narrow(0, offset, fixed);
}

Tensor BranchWork::flat(BufferId id) const { return call.buffers[call.layout().buffers[index_of(*this, id)]]; }

Tensor BranchWork::cached(BufferId id, int64_t slot) const {
  const ModelContext& context = call.context;
  const BlockBuffer& buffer = context.layout.buffers[call.layout().buffers[index_of(*this, id)]];
  const auto of_last = [&](int64_t layers) { return buffer.cached(layers, context.longest_row); };
  const int64_t later = context.spec.layers - 1 - call.layer;
  return slice(flat(id), Range{of_last(later), of_last(later + 1)}.shifted(slot * of_last(context.spec.layers)));
}

void BranchWork::show(BufferId id) const {
  if (call.watch == nullptr) return;
  const int index = index_of(*this, id);
  const char* label = call.layout().block.buffers[index].label;
  SHARDFIT_ASSERT(label != nullptr && index < kStationsOfALayer - 1);
  (*call.watch)(call.backward ? kStationsOfALayer - 2 - index : index, label, (*this)[id],
                pass.first_token + tile.begin);
}

}  // namespace shardfit
