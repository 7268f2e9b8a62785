#include "state_io/state.h"

#include <algorithm>
#include <memory>

#include "checkpoint/state_file.h"
#include "state_io/load.h"
#include "state_io/moment_reader.h"

namespace shardfit {
namespace {

// One of a rank's arrays, and what a checkpoint calls it.
struct HeldArray {
  StateArray saved;
  const TieredArray& values;
  std::vector<std::vector<Moments::Piece>> pieces;  // For each group: the elements that it has values of.

  // The values of some elements of a piece.
  Range place_of(const Moments::Piece& piece, Range range) const {
    const int64_t each = saved == kMomentScalePairs ? kElementsPerMomentScale : 1;
    range = range.shifted(piece.start - piece.range.begin);
    return {range.begin / each, range.end / each};
  }
};

// The codes come last, so that every piece of a file is aligned.
std::vector<HeldArray> arrays_of(const Weights& weights, const Optimizer& optimizer, bool with_masters) {
  const Moments& moments = optimizer.moments();
  const auto of_kind = [&moments](bool narrow) {
    std::vector<std::vector<Moments::Piece>> pieces = moments.pieces;
    for (auto& of_group : pieces)
      std::erase_if(of_group, [narrow](const auto& piece) { return piece.narrow != narrow; });
    return pieces;
  };
  std::vector<HeldArray> arrays{{kFirstMoments, moments.first, of_kind(false)},
                                {kSecondMoments, moments.second, of_kind(false)}};
  if (with_masters) {
    const Sharding& sharding = weights.context().sharding;
    arrays.push_back({kMasters, weights.masters(), {}});
    for (int group = 0; group < sharding.group_count(); ++group) {
      arrays.back().pieces.push_back(
          {Moments::Piece{sharding.owned(group), false, weights.owned_masters(group).begin}});
    }
  }
  arrays.push_back({kMomentScalePairs, moments.scales, of_kind(true)});
  arrays.push_back({kMomentCodePairs, moments.codes, of_kind(true)});
  return arrays;
}

// Replicas own the same shard, and each writes its share of it. In stage 0 all ranks are replicas.
Range written_by(const RankContext& context, int group) {
  const Collectives& replicas = context.teams.replicas();
  const Range owned = context.sharding.owned(group);
  const int64_t size = owned.size() / replicas.size();
  return Range{0, size}.shifted(owned.begin + size * replicas.rank());
}

// Calls action(segment, first entry in its tensor, entries counted from the start of `range`).
template <class Action>
void for_each_part(const StateArray& array, const Group& group, Range range, const Action& action) {
  for (const Segment& segment : group.segments) {
    const Range part = overlap(range, {segment.offset, segment.offset + segment.elements});
    if (part.size() == 0) continue;
    action(segment, (segment.tensor_offset + part.begin - segment.offset) / array.elements,
           Range{(part.begin - range.begin) / array.elements, ceil_div(part.end - range.begin, array.elements)});
  }
}

std::span<std::byte> bytes_of(const StateArray& array, const Tensor& flat, Range entries) {
  return {static_cast<std::byte*>(flat.data_ptr()) + (array.entry * entries.begin).count,
          static_cast<std::size_t>((array.entry * entries.size()).count)};
}

std::vector<StatePiece> pieces_of(const RankContext& context, const std::vector<HeldArray>& arrays) {
  std::vector<StatePiece> pieces;
  for (const HeldArray& array : arrays) {
    for (int group = 0; group < context.sharding.group_count(); ++group) {
      for (const Moments::Piece& piece : array.pieces[group]) {
        for_each_part(array.saved, context.sharding.groups()[group], overlap(piece.range, written_by(context, group)),
                      [&](const Segment& segment, int64_t first, Range part) {
                        pieces.push_back({array.saved, segment.name, first, part.size()});
                      });
      }
    }
  }
  return pieces;
}

// With many ranks, the pieces of all would outweigh the reserve.
std::shared_ptr<const StateReader> reader_of_owned(const Sharding& sharding, const Path& checkpoint,
                                                   const Manifest& manifest) {
  std::map<std::string, std::vector<Range>> owned;
  for (int group = 0; group < sharding.group_count(); ++group) {
    for_each_part(kMasters, sharding.groups()[group], sharding.owned(group),
                  [&](const Segment& segment, int64_t first, Range part) {
                    owned[segment.name].push_back({first, first + part.size()});
                  });
  }
  return std::make_shared<const StateReader>(checkpoint, manifest, [&owned](const StatePiece& piece) {
    const int64_t each = piece.array.elements;
    const Range elements{piece.first * each, (piece.first + piece.entries) * each};
    return std::ranges::any_of(owned[piece.tensor],
                               [elements](Range range) { return overlap(range, elements).size() > 0; });
  });
}

void write_state_of(const RankContext& context, const HeldArray& array, int group,
                    const std::shared_ptr<StateWriter>& writer) {
  Mover& mover = context.mover;
  for (const Moments::Piece& piece : array.pieces[group]) {
    for (const Range chunk : chunks_of(overlap(piece.range, written_by(context, group)), mover.loan_elements())) {
      const Mover::Loan loan = mover.borrow(array.values, array.place_of(piece, chunk), Mover::Access::kRead, {});
      const auto append = [&source = context.sharding.groups()[group], writer, saved = array.saved, chunk,
                           values = loan.tensor] {
        for_each_part(saved, source, chunk, [&](const Segment& /*segment*/, int64_t /*first*/, Range part) {
          writer->append(bytes_of(saved, values, part));
        });
      };
      mover.give_back(loan, context.streams.disk_write.run(loan.ready, append));
    }
  }
}

Event read_state_of(const RankContext& context, const HeldArray& array, int group,
                    const std::shared_ptr<const StateReader>& reader) {
  Mover& mover = context.mover;
  Event loaded;
  for (const Moments::Piece& piece : array.pieces[group]) {
    for (const Range chunk : chunks_of(piece.range, mover.loan_elements())) {
      const Mover::Loan loan = mover.borrow(array.values, array.place_of(piece, chunk), Mover::Access::kWrite, {});
      const auto fill = [&source = context.sharding.groups()[group], reader, saved = array.saved, chunk,
                         into = loan.tensor] {
        into.zero_();
        for_each_part(saved, source, chunk, [&](const Segment& segment, int64_t first, Range part) {
          const int64_t end =
              std::min((first + part.size()) * saved.elements, segment.tensor_offset + segment.elements);
          read_in_any_width(*reader, saved, segment.name, {first * saved.elements, end}, bytes_of(saved, into, part));
        });
      };
      loaded += mover.give_back(loan, context.streams.host.run(loan.ready, fill));
    }
  }
  return loaded;
}

}  // namespace

CheckedFile save_state(const Weights& weights, const Optimizer& optimizer, const Path& checkpoint) {
  const RankContext& context = weights.context();
  const Sharding& sharding = context.sharding;
  context.streams.synchronize(context.streams.everything());  // The last update.

  const std::vector<HeldArray> arrays = arrays_of(weights, optimizer, sharding.placement().compute != DType::kFloat32);
  const auto writer = std::make_shared<StateWriter>(checkpoint, context.collectives.rank(), pieces_of(context, arrays));
  for (const HeldArray& array : arrays) {
    for (int group = 0; group < sharding.group_count(); ++group) {
      const Event earlier = context.streams.disk_write.last();
      write_state_of(context, array, group, writer);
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
  for (const HeldArray& array : arrays_of(weights, optimizer, has_masters)) {
    for (int group = 0; group < context.sharding.group_count(); ++group) {
      const Event loaded = read_state_of(context, array, group, reader);
      if (array.saved == kMasters) weights.publish(group, loaded);
      context.streams.synchronize(loaded);  // Bounds the queues.
    }
  }
  context.streams.synchronize(context.streams.everything());
}

}  // namespace shardfit
