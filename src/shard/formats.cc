#include "shard/formats.h"

#include <algorithm>

namespace shardfit {
namespace {

constexpr int64_t kSegmentAlignment = 256;  // Bytes, which the fast GPU kernels want.

bool is_plain(const Segment& segment, DType type) { return !segment.format.packed() && segment.format.type == type; }

}  // namespace

void pack_group(Group& group, int ranks) {
  const DType type = group.segments.front().format.type;
  const bool as_it_is = lies_as(group, type);
  Bytes end;
  for (Segment& segment : group.segments) {
    segment.stored_at = as_it_is ? size_of(type) * segment.offset : Bytes{round_up(end.count, kSegmentAlignment)};
    end = segment.stored_at + segment.format.size(segment.elements);
  }
  if (as_it_is) end = size_of(type) * group.elements;
  group.words = round_up(ceil_div(end.count, size_of(kPackedWord).count), kBlockElements * ranks);
}

bool lies_as(const Group& packed, DType type) {
  return std::ranges::all_of(packed.segments, [type](const Segment& segment) { return is_plain(segment, type); });
}

void settle_moments(Group& group) {
  const auto end_of = [](const Segment& segment) { return segment.offset + segment.elements; };
  for (auto first = group.segments.begin(); first != group.segments.end();) {
    auto last = first;  // Of the segments that share blocks.
    while (last + 1 != group.segments.end() && last[1].offset < round_up(end_of(*last), kBlockElements)) ++last;
    const bool narrow = std::all_of(first, last + 1, [](const Segment& segment) {
      return segment.narrow_moments && segment.offset % kByteBlock == 0 && segment.tensor_offset % kByteBlock == 0;
    });
    for (; first != last + 1; ++first) first->narrow_moments = narrow;
  }
}

// The padding of a group that has any narrow moments counts as narrow, which takes less room.
std::vector<MomentRun> moment_runs(const Group& group) {
  if (std::ranges::none_of(group.segments, &Segment::narrow_moments)) return {{0, group.elements, false}};
  std::vector<MomentRun> runs;
  const auto extend = [&runs](int64_t end, bool narrow) {
    const int64_t begin = runs.empty() ? 0 : runs.back().end;
    if (end <= begin) return;
    if (runs.empty() || runs.back().narrow != narrow) runs.push_back({begin, end, narrow});
    runs.back().end = end;
  };
  for (const Segment& segment : group.segments) {
    if (segment.narrow_moments) continue;
    extend(round_down(segment.offset, kBlockElements), /*narrow=*/true);
    extend(round_up(segment.offset + segment.elements, kBlockElements), /*narrow=*/false);
  }
  extend(group.elements, /*narrow=*/true);
  return runs;
}

MomentCounts count_moments(const Group& group) {
  MomentCounts counts;
  for (const MomentRun& run : moment_runs(group)) (run.narrow ? counts.narrow : counts.wide) += run.end - run.begin;
  return counts;
}

}  // namespace shardfit
