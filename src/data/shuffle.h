// The permutations of 0..count-1 that other trainers draw, so that a run sees its rows as it did there.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfit {

// torch.randperm(count) from a CPU generator with that seed. From 214 million items on, torch draws another.
std::vector<std::int64_t> torch_permutation(std::int64_t count, std::uint64_t seed);

// numpy.random.default_rng(seed).permutation(count).
std::vector<std::int64_t> numpy_permutation(std::int64_t count, std::uint64_t seed);

}  // namespace shardfit
