#include "state_io/load.h"

#include <memory>

#include "base/error.h"
#include "base/random.h"
#include "ops/ops.h"
#include "state_io/packer.h"
#include "state_io/weight_check.h"

namespace shardfit {
namespace {

// Fills `into` with the elements `wanted` of one tensor. `raw` is fp32 scratch, at least as long.
void initialise(const Segment& segment, Range wanted, std::uint64_t seed, const Tensor& into, const Tensor& raw) {
  const std::uint64_t key = random_key(seed, segment.name);
  auto* values = raw.data_ptr<float>();
  for (int64_t i = wanted.begin; i < wanted.end; ++i) {
    const double uniform = static_cast<double>(random_bits(key, i) >> 11) * 0x1p-52 - 1;  // From -1 to 1.
    *values++ = static_cast<float>(uniform * segment.initial_bound);
  }
  ops::convert(into, raw.narrow(0, 0, wanted.size()));
}

}  // namespace

void read_stored(const std::string& name, const StoredTensor& stored, Range wanted, const Tensor& into,
                 const Tensor& raw, DType compute) {
  const Range in_file = overlap(wanted, {0, stored.elements});
  if (in_file.size() > 0) {
    const Bytes element = size_of(stored.dtype);
    const Tensor as_stored = raw.view(scalar_type(stored.dtype)).narrow(0, 0, in_file.size());
    if (stored.coding) {
      stored.coding->read(in_file.begin, {as_stored.data_ptr<float>(), static_cast<std::size_t>(in_file.size())});
    } else {
      stored.ranges().front().read(element * in_file.begin, as_stored.data_ptr(), element * in_file.size());
    }
    check_weights({stored.file, name, stored.dtype, as_stored.const_data_ptr(), in_file.size(), in_file.begin},
                  compute);
    ops::convert(into.narrow(0, 0, in_file.size()), as_stored);
  }
  const int64_t added = wanted.size() - in_file.size();  // Rows for new tokens.
  SHARDFIT_ASSERT(added == 0 || !stored.new_row.empty());
  auto* values = raw.data_ptr<float>();
  for (int64_t i = wanted.end - added; i < wanted.end; ++i) *values++ = stored.new_row[i % stored.new_row.size()];
  ops::convert(into.narrow(0, in_file.size(), added), raw.narrow(0, 0, added));
}

void load_elements(const Group& group, Range wanted, const WeightIndex& index, std::uint64_t seed, const Tensor& into,
                   const Tensor& raw, DType compute) {
  into.zero_();
  for (const Segment& segment : group.segments) {
    const Range part = overlap(wanted, {segment.offset, segment.offset + segment.elements});
    if (part.size() == 0) continue;
    const Range in_tensor = part.shifted(segment.tensor_offset - segment.offset);
    const Tensor values = slice(into, part.shifted(-wanted.begin));
    const auto stored = index.find(segment.name);
    if (stored == index.end()) {
      initialise(segment, in_tensor, seed, values, raw);
      continue;
    }
    read_stored(segment.name, stored->second, in_tensor, values, raw, compute);
  }
}

void load_weights(Weights& weights, const WeightIndex& index, std::uint64_t seed) {
  const RankContext& context = weights.context();
  Mover& mover = context.mover;
  const DType compute = context.sharding.placement().compute;
  const auto packer = std::make_shared<Packer>(index, compute);  // For the host stream alone.
  for (int group = 0; group < context.sharding.group_count(); ++group) {
    const Range owned = context.sharding.owned(group);
    const int64_t to_masters = weights.owned_masters(group).begin - owned.begin;
    Event loaded;
    for (const Range chunk : chunks_of(owned, mover.loan_elements())) {
      const Mover::Loan masters = mover.borrow(weights.masters(), chunk.shifted(to_masters), Mover::Access::kWrite, {});
      const Mover::Loan raw = mover.scratch(at::kFloat, chunk.size());
      const Event filled = context.streams.host.run(
          masters.ready + raw.ready, [&source = context.sharding.groups()[group], &index, packer, seed, compute, chunk,
                                      into = masters.tensor, raw = raw.tensor] {
            if (source.words > 0) {
              packer->load(source, chunk, into);
            } else {
              load_elements(source, chunk, index, seed, into, raw, compute);
            }
          });
      mover.give_back(raw, filled);
      loaded += mover.give_back(masters, filled);
    }
    weights.publish(group, loaded);
    context.streams.synchronize(loaded);  // Bounds the queues: a large model has a million chunks.
  }
  context.streams.synchronize(context.streams.everything());
}

}  // namespace shardfit
