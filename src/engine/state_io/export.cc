#include "state_io/export.h"

#include <memory>
#include <numeric>

#include "checkpoint/model_writer.h"

namespace shardfit {
namespace {

// Returns the event after which `whole` may be reused.
Event write_group(const RankContext& context, const Group& group, const Lease& whole,
                  const std::shared_ptr<ModelWriter>& writer) {
  Mover& mover = context.mover;
  Event read = whole.ready;
  for (const Segment& segment : group.segments) {
    for (const Range chunk : chunks_of({0, segment.elements}, mover.loan_elements())) {
      const Mover::Loan loan = mover.scratch(whole.tensor.scalar_type(), chunk.size());
      read = mover.download(loan.tensor, slice(whole.tensor, chunk.shifted(segment.offset)), whole.ready + loan.ready);
      mover.give_back(loan, context.streams.disk_write.run(read, [writer, &segment, chunk, values = loan.tensor] {
        writer->write(segment.name, segment.tensor_offset + chunk.begin, values.const_data_ptr(), chunk.size());
      }));
    }
  }
  return read;
}

// `writer` is null on all ranks but one.
void write_groups(Weights& weights, const std::shared_ptr<ModelWriter>& writer) {
  const RankContext& context = weights.context();
  std::vector<int> groups(context.sharding.group_count());
  std::iota(groups.begin(), groups.end(), 0);
  weights.expect(groups);
  for (const int group : groups) {
    const Lease whole = weights.acquire(group);
    const Event read = writer ? write_group(context, context.sharding.groups()[group], whole, writer) : whole.ready;
    weights.release(read);
    context.streams.synchronize(read);  // Bounds the queues.
  }
  context.streams.synchronize(context.streams.everything());
}

}  // namespace

void export_model(Weights& trained, Weights& frozen, const PreparedJob& prepared, const Path& folder) {
  const bool leader = trained.context().collectives.rank() == 0;
  const auto writer = leader ? std::make_shared<ModelWriter>(prepared, folder) : nullptr;
  try {
    write_groups(trained, writer);
    if (prepared.tuning.adapters.empty()) write_groups(frozen, writer);  // An adapter is saved without its base.
    if (writer) writer->commit();
  } catch (const std::exception&) {
    if (writer) writer->discard();
    throw;
  }
}

}  // namespace shardfit
