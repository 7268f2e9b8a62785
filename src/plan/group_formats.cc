#include "plan/group_formats.h"

#include <algorithm>
#include <map>
#include <set>

#include "arch/tower.h"
#include "base/text.h"

namespace shardfit {
namespace {

void pack_groups(GroupSet& frozen, const Tuning& tuning, int ranks) {
  for (Group& group : frozen.groups) {
    for (Segment& segment : group.segments) {
      const auto found = tuning.packed.find(segment.name);
      segment.format = found == tuning.packed.end() ? Format{.type = tuning.beside_packed} : found->second;
    }
    pack_group(group, ranks);
  }
  frozen.packed = true;
}

// Embeddings keep fp32 moments, as under the Trainer: a rare token's would be lost beside a frequent one's.
void narrow_moments_of(GroupSet& trained, const ModelSpec& spec) {
  std::map<std::string_view, int64_t> sizes;  // A tensor may be cut into several segments.
  for (const Group& group : trained.groups) {
    for (const Segment& segment : group.segments) sizes[segment.name] += segment.elements;
  }
  sizes[spec.embedding.name] = 0;
  if (spec.positions) sizes[spec.positions->name] = 0;
  const std::string table = spec.tower ? spec.tower->stored_name(spec.tower->position_table) : "";
  sizes[table] = 0;
  trained.moments.reserve(trained.groups.size());
  for (Group& group : trained.groups) {
    for (Segment& segment : group.segments) segment.narrow_moments = sizes[segment.name] >= kFewestNarrowElements;
    settle_moments(group);
    trained.moments.push_back(count_moments(group));
  }
}

}  // namespace

void give_formats(ModelLayout& layout, const ModelSpec& spec, const Tuning& tuning, int ranks) {
  if (!tuning.packed.empty()) pack_groups(layout.frozen, tuning, ranks);
  if (tuning.narrow_moments) narrow_moments_of(layout.trained, spec);
  for (const Group& group : layout.frozen.groups) {
    layout.frozen.stored += group.stored();
    layout.frozen.largest_stored = std::max(layout.frozen.largest_stored, group.stored());
  }
}

MomentCounts moment_lengths(const GroupSet& trained, int shards) {
  if (trained.moments.empty()) return {trained.elements / shards, 0};
  MomentCounts lengths;
  for (const MomentCounts group : trained.moments) {
    const MomentCounts room = moment_room(group, shards);
    lengths = {lengths.wide + room.wide, lengths.narrow + room.narrow};
  }
  return lengths;
}

std::string packed_formats(const Tuning& tuning) {
  std::set<std::string> names;
  for (const auto& [tensor, format] : tuning.packed) {
    if (format.packed()) names.insert(name_of(format));
  }
  return join({names.begin(), names.end()}, " and ");
}

}  // namespace shardfit
