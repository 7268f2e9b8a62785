#include "zero/moments.h"

#include "ops/packed.h"

namespace shardfit {

Moments::Moments(const RankContext& context)
    : first(context.memory.array("first_moments", DType::kFloat32)),
      second(context.memory.array("second_moments", DType::kFloat32)),
      codes(context.memory.array("moment_codes", at::kShort)),
      scales(context.memory.array("moment_scales", DType::kFloat32)),
      pieces(context.sharding.group_count()) {
  if (codes.size() > 0) ops::upload_codes(codes.view(Tier::kDevice, {}).device());
  const Sharding& sharding = context.sharding;
  MomentCounts before;
  for (int group = 0; group < sharding.group_count(); ++group) {
    MomentCounts next = before;
    for (const MomentRun& run : moment_runs(sharding.groups()[group])) {
      const Range range = overlap({run.begin, run.end}, sharding.owned(group));
      if (range.size() == 0) continue;
      int64_t& start = run.narrow ? next.narrow : next.wide;
      pieces[group].push_back({range, run.narrow, start});
      start += range.size();
    }
    const MomentCounts room = moment_room(count_moments(sharding.groups()[group]), sharding.placement().shards());
    before = {before.wide + room.wide, before.narrow + room.narrow};
  }
}

}  // namespace shardfit
