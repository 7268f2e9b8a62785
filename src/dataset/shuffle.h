// The random numbers that other trainers draw, so that a run sees its rows as it did there.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace shardfit {

// torch.randperm(count) from a CPU generator with that seed. From 214 million items on, torch draws another.
std::vector<std::int64_t> torch_permutation(std::int64_t count, std::uint64_t seed);

// numpy.random.default_rng(seed).permutation(count).
std::vector<std::int64_t> numpy_permutation(std::int64_t count, std::uint64_t seed);

// numpy.random.default_rng(seed): PCG XSL-RR 128/64.
class NumpyGenerator {
 public:
  explicit NumpyGenerator(std::uint64_t seed);

  std::uint32_t up_to(std::uint32_t largest);  // As its shuffle draws.
  double uniform();                            // random()

 private:
  __extension__ using Uint128 = unsigned __int128;
  std::uint64_t next_word();
  std::uint32_t next_half();

  Uint128 state_ = 0;
  Uint128 increment_ = 0;
  std::uint64_t word_ = 0;  // Handed out in halves, the low one first.
  bool half_left_ = false;
};

// numpy.random.RandomState(seed).
class NumpyRandomState {
 public:
  explicit NumpyRandomState(std::uint64_t seed) : random_(static_cast<std::uint32_t>(seed)) {}

  std::int64_t below(std::int64_t count);  // randint(0, count), for a count up to 2^32.
  std::vector<std::int64_t> permutation(std::int64_t count);

 private:
  std::mt19937 random_;
};

std::vector<std::int64_t> identity_permutation(std::int64_t count);

}  // namespace shardfit
