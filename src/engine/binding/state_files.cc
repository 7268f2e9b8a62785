#include "binding/state_files.h"

#include <algorithm>
#include <map>

namespace shardfit {
namespace {

// One group of one array.
struct Stretch {
  ArrayName array;
  int group;

  bool trained() const { return array != ArrayName::kFrozen; }
  bool is_moment() const { return array == ArrayName::kFirstMoments || array == ArrayName::kSecondMoments; }
  StateArray name() const {
    return !is_moment() ? kMasters : array == ArrayName::kFirstMoments ? kFirstMoments : kSecondMoments;
  }
  std::vector<SegmentPart> parts(const ModuleState& state, Range range) const {
    return parts_within(state.layout().set(trained()), group, range);
  }
};

std::vector<Stretch> stretches_of(const ModuleState& state, bool with_frozen, bool with_moments) {
  std::vector<ArrayName> arrays{ArrayName::kMasters};
  if (with_frozen) arrays.push_back(ArrayName::kFrozen);
  if (with_moments) arrays.insert(arrays.end(), {ArrayName::kFirstMoments, ArrayName::kSecondMoments});
  std::vector<Stretch> stretches;
  for (const ArrayName array : arrays) {
    for (int group = 0; group < state.sharding(array != ArrayName::kFrozen).group_count(); ++group) {
      stretches.push_back({array, group});
    }
  }
  return stretches;
}

// Also where every rank holds all of a group, each writes an equal share.
Range share_to_write(const ModuleState& state, const Stretch& stretch) {
  const Collectives& ranks = state.session().collectives();
  const int64_t size = state.sharding(stretch.trained()).groups()[stretch.group].elements / ranks.size();
  return Range{0, size}.shifted(size * ranks.rank());
}

std::span<float> span_of(const Tensor& flat, Range range) {
  return {flat.data_ptr<float>() + range.begin, static_cast<std::size_t>(range.size())};
}

}  // namespace

CheckedFile save_module(ModuleState& state, const Path& folder, bool with_frozen, bool with_moments) {
  const std::vector<Stretch> stretches = stretches_of(state, with_frozen, with_moments);
  std::vector<StatePiece> pieces;
  for (const Stretch& stretch : stretches) {
    for (const SegmentPart& part : stretch.parts(state, share_to_write(state, stretch))) {
      pieces.push_back({stretch.name(), part.segment.name, part.first, part.place.size()});
    }
  }
  StateWriter writer(folder, state.session().collectives().rank(), pieces);
  for (const Stretch& stretch : stretches) {
    state.visit(stretch.array, stretch.group, share_to_write(state, stretch), Mover::Access::kRead,
                [&](Range chunk, const Tensor& values) {
                  const Tensor wide = values.to(at::kFloat);
                  for (const SegmentPart& part : stretch.parts(state, chunk)) writer.append(span_of(wide, part.place));
                });
  }
  return writer.finish();
}

StateReader open_state_files(const Path& folder, const std::vector<std::string>& files,
                             const std::function<bool(const StatePiece&)>& wanted) {
  Manifest manifest;
  for (const std::string& name : files) manifest.files.push_back({name, CheckedFile::Role::kState, {}, {}});
  return {folder, manifest, wanted};
}

void load_module(ModuleState& state, const Path& folder, const std::vector<std::string>& files,
                 const std::vector<int64_t>& weights, const std::vector<int64_t>& moments) {
  const std::vector<Stretch> stretches = stretches_of(state, /*with_frozen=*/true, std::ranges::count(moments, 1) > 0);
  const auto owned = [&state](const Stretch& stretch) {
    return state.sharding(stretch.trained()).owned(stretch.group);
  };

  std::map<std::string, std::vector<Range>> needed;  // With many ranks, the pieces of all would take much memory.
  for (const Stretch& stretch : stretches) {
    if (stretch.is_moment()) continue;
    for (const SegmentPart& part : stretch.parts(state, owned(stretch))) {
      needed[part.segment.name].push_back(Range{0, part.place.size()}.shifted(part.first));
    }
  }
  const StateReader reader = open_state_files(folder, files, [&needed](const StatePiece& piece) {
    return std::ranges::any_of(needed[piece.tensor], [&piece](Range range) {
      return overlap(range, Range{0, piece.entries}.shifted(piece.first)).size() > 0;
    });
  });

  for (const Stretch& stretch : stretches) {
    const std::vector<int64_t>& marked = stretch.is_moment() ? moments : weights;
    state.visit(stretch.array, stretch.group, owned(stretch), Mover::Access::kReadWrite,
                [&](Range chunk, const Tensor& values) {
                  const Tensor wide = values.to(at::kFloat);
                  for (const SegmentPart& part : stretch.parts(state, chunk)) {
                    if (marked.at(part.parameter) == 0) continue;
                    reader.read(stretch.name(), part.segment.name, part.first, span_of(wide, part.place));
                  }
                  if (!wide.is_same(values)) values.copy_(wide);
                });
  }
}

}  // namespace shardfit
