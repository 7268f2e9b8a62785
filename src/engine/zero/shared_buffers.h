// What the CPU ranks of a shard group on one host keep in one memory, so that nothing is copied between them.
//
// In stage 3 their shards of the weights lie side by side as whole groups. Each rank writes its own and all compute
// with them in place. From stage 2 on their gradients lie there too (shared_sums.h). An array is shared only if no rank
// offloads any of it. A rank takes no more memory for this than the plan gives it.
#pragma once

#include <vector>

#include "zero/sharding.h"

namespace shardfit {

// Empty where the ranks cannot share memory. A collective of all ranks of the job.
// `ranks` are the placements of all of them, and `requests` this one's buffers.
std::vector<SharedBuffer> share_buffers(const std::vector<RankPlacement>& ranks,
                                        const std::vector<BufferRequest>& requests, const Sharding& trained,
                                        const Sharding& frozen, Collectives& shard_group);

}  // namespace shardfit
