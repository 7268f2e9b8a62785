#include "checkpoint/load.h"

#include <ATen/ops/zeros.h>
#include <fmt/core.h>

#include <cmath>

#include "ops/ops.h"

namespace shardfit {
namespace {

// Fills `into` (fp32) with the group's elements `wanted`. `raw` is bytes, as many as `into` has.
void read_elements(const Group& group, Range wanted, const WeightIndex& index, const Tensor& into, const Tensor& raw) {
  into.zero_();
  for (const Segment& segment : group.segments) {
    const Range part = overlap(wanted, {segment.offset, segment.offset + segment.elements});
    if (part.size() == 0) continue;
    const StoredTensor& stored = index.at(segment.name);
    const Bytes element = size_of(stored.dtype);
    const Tensor as_stored = raw.view(scalar_type(stored.dtype)).narrow(0, 0, part.size());
    File::open_for_reading(stored.file)
        .read_at(stored.offset + element * (segment.tensor_offset + part.begin - segment.offset), as_stored.data_ptr(),
                 element * part.size());
    ops::convert(slice(into, part.shifted(-wanted.begin)), as_stored);

    const Tensor squares = at::zeros({1}, at::kDouble);
    ops::add_squares(squares, slice(into, part.shifted(-wanted.begin)));
    if (!std::isfinite(squares.item<double>())) {
      throw UserError(
          fmt::format("{}: the tensor {} holds NaN or infinity, so no loss could be computed. Download the model "
                      "again, or start from an earlier checkpoint.",
                      stored.file.string(), segment.name));
    }
  }
}

}  // namespace

void load_weights(const RankContext& context, const WeightIndex& index, Weights& weights) {
  Mover& mover = context.mover;
  for (int group = 0; group < context.sharding.group_count(); ++group) {
    const Range owned = context.sharding.owned(group);
    const int64_t to_masters = weights.owned_masters(group).begin - owned.begin;
    Event loaded;
    for (const Range chunk : chunks_of(owned, mover.loan_elements())) {
      const Mover::Loan masters = mover.borrow(weights.masters(), chunk.shifted(to_masters), Mover::Access::kWrite, {});
      const Mover::Loan raw = mover.scratch(at::kFloat, chunk.size());
      const Event read = context.streams.host.run(
          masters.ready + raw.ready, [&source = context.sharding.groups()[group], &index, chunk, into = masters.tensor,
                                      raw = raw.tensor] { read_elements(source, chunk, index, into, raw); });
      mover.give_back(raw, read);
      loaded += mover.give_back(masters, read);
    }
    weights.publish(group, loaded);
    context.streams.synchronize(loaded);  // Bounds the queues: a large model has a million chunks.
  }
  context.streams.synchronize(context.streams.everything());
}

}  // namespace shardfit
