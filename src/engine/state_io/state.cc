#include "state_io/state.h"

#include <algorithm>
#include <memory>

#include "checkpoint/state_file.h"
#include "state_io/load.h"

namespace shardfit {
namespace {

struct StateArray {
  std::string_view name;
  const TieredArray& values;
  bool whole_groups;
};

std::vector<StateArray> arrays_of(const Weights& weights, const Optimizer& optimizer, bool with_masters) {
  std::vector<StateArray> arrays{{kFirstMoments, optimizer.first_moments(), false},
                                 {kSecondMoments, optimizer.second_moments(), false}};
  if (with_masters) {
    arrays.push_back({kMasters, weights.masters(), weights.whole_masters()});
  }
  return arrays;
}

// Where a range of a group that this rank owns lies in the array.
Range place_in(const StateArray& array, const Sharding& sharding, int group, Range range) {
  return range.shifted(sharding.owned_in(array.whole_groups, group).begin - sharding.owned(group).begin);
}

// Replicas own the same shard, and each writes its share of it. In stage 0 all ranks are replicas.
Range written_by(const RankContext& context, int group) {
  const Collectives& replicas = context.teams.replicas();
  const Range owned = context.sharding.owned(group);
  const int64_t size = owned.size() / replicas.size();
  return Range{0, size}.shifted(owned.begin + size * replicas.rank());
}

// Calls action(segment, first element in its tensor, elements counted from the start of `range`).
template <class Action>
void for_each_part(const Group& group, Range range, const Action& action) {
  for (const Segment& segment : group.segments) {
    const Range part = overlap(range, {segment.offset, segment.offset + segment.elements});
    if (part.size() > 0)
      action(segment, segment.tensor_offset + part.begin - segment.offset, part.shifted(-range.begin));
  }
}

std::span<float> floats(const Tensor& flat, Range range) {
  return {flat.data_ptr<float>() + range.begin, static_cast<std::size_t>(range.size())};
}

std::vector<StatePiece> pieces_of(const RankContext& context, const std::vector<StateArray>& arrays) {
  std::vector<StatePiece> pieces;
  for (const StateArray& array : arrays) {
    for (int group = 0; group < context.sharding.group_count(); ++group) {
      for_each_part(context.sharding.groups()[group], written_by(context, group),
                    [&](const Segment& segment, int64_t first, Range part) {
                      pieces.push_back({std::string(array.name), segment.name, first, part.size()});
                    });
    }
  }
  return pieces;
}

// With many ranks, the pieces of all would outweigh the reserve.
std::shared_ptr<const StateReader> reader_of_owned(const Sharding& sharding, const Path& checkpoint,
                                                   const Manifest& manifest) {
  std::map<std::string, std::vector<Range>> owned;
  for (int group = 0; group < sharding.group_count(); ++group) {
    for_each_part(sharding.groups()[group], sharding.owned(group),
                  [&](const Segment& segment, int64_t first, Range part) {
                    owned[segment.name].push_back({first, first + part.size()});
                  });
  }
  return std::make_shared<const StateReader>(checkpoint, manifest, [&owned](const StatePiece& piece) {
    return std::ranges::any_of(owned[piece.tensor], [&piece](Range range) {
      return overlap(range, {piece.first, piece.first + piece.elements}).size() > 0;
    });
  });
}

Event read_group(const RankContext& context, const StateArray& array, int group,
                 const std::shared_ptr<const StateReader>& reader) {
  Mover& mover = context.mover;
  Event loaded;
  for (const Range chunk : chunks_of(context.sharding.owned(group), mover.loan_elements())) {
    const Mover::Loan loan =
        mover.borrow(array.values, place_in(array, context.sharding, group, chunk), Mover::Access::kWrite, {});
    const Event filled = context.streams.host.run(
        loan.ready, [&source = context.sharding.groups()[group], reader, name = array.name, chunk, into = loan.tensor] {
          into.zero_();
          for_each_part(source, chunk, [&](const Segment& segment, int64_t first, Range part) {
            reader->read(name, segment.name, first, floats(into, part));
          });
        });
    loaded += mover.give_back(loan, filled);
  }
  return loaded;
}

}  // namespace

CheckedFile save_state(const Weights& weights, const Optimizer& optimizer, const Path& checkpoint) {
  const RankContext& context = weights.context();
  const Sharding& sharding = context.sharding;
  Mover& mover = context.mover;
  context.streams.synchronize(context.streams.everything());  // The last update.

  const std::vector<StateArray> arrays = arrays_of(weights, optimizer, sharding.placement().compute != DType::kFloat32);
  const auto writer = std::make_shared<StateWriter>(checkpoint, context.collectives.rank(), pieces_of(context, arrays));
  for (const StateArray& array : arrays) {
    for (int group = 0; group < sharding.group_count(); ++group) {
      const Event earlier = context.streams.disk_write.last();
      for (const Range chunk : chunks_of(written_by(context, group), mover.loan_elements())) {
        const Mover::Loan loan =
            mover.borrow(array.values, place_in(array, sharding, group, chunk), Mover::Access::kRead, {});
        const auto append = [&source = sharding.groups()[group], writer, chunk, values = loan.tensor] {
          for_each_part(source, chunk, [&](const Segment& /*segment*/, int64_t /*first*/, Range part) {
            writer->append(floats(values, part));
          });
        };
        mover.give_back(loan, context.streams.disk_write.run(loan.ready, append));
      }
      context.streams.synchronize(earlier);  // Bounds the queues, and leaves the disk a group to write.
    }
  }
  context.streams.synchronize(context.streams.everything());
  return writer->finish();
}

void load_state(Weights& weights, const Optimizer& optimizer, const Path& checkpoint, const Manifest& manifest,
                const WeightIndex& model) {
  const RankContext& context = weights.context();
  const bool has_masters = manifest.placement.compute != DType::kFloat32;
  if (!has_masters) load_weights(weights, model, /*seed=*/0);

  const auto reader = reader_of_owned(context.sharding, checkpoint, manifest);
  for (const StateArray& array : arrays_of(weights, optimizer, has_masters)) {
    for (int group = 0; group < context.sharding.group_count(); ++group) {
      const Event loaded = read_group(context, array, group, reader);
      if (array.name == kMasters) weights.publish(group, loaded);
      context.streams.synchronize(loaded);  // Bounds the queues.
    }
  }
  context.streams.synchronize(context.streams.everything());
}

}  // namespace shardfit
