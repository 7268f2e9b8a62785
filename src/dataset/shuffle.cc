#include "dataset/shuffle.h"

#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

// NumPy's SeedSequence(seed).generate_state(4, uint64).
std::array<uint64_t, 4> expand_seed(uint64_t seed) {
  const auto hasher = [](uint32_t state, uint32_t multiplier) {
    return [state, multiplier](uint32_t value) mutable {
      value ^= state;
      state *= multiplier;
      value *= state;
      return value ^ (value >> 16);
    };
  };
  auto hash_in = hasher(0x43b0d7e5, 0x931e8875);
  std::array<uint32_t, 4> pool = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), 0, 0};
  for (uint32_t& word : pool) word = hash_in(word);
  for (std::size_t from = 0; from < pool.size(); ++from) {
    for (std::size_t to = 0; to < pool.size(); ++to) {
      if (from == to) continue;
      const uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * hash_in(pool[from]);
      pool[to] = mixed ^ (mixed >> 16);
    }
  }
  auto hash_out = hasher(0x8b51f9dd, 0x58f38ded);
  std::array<uint64_t, 4> words{};
  for (std::size_t half = 0; half < 2 * words.size(); ++half) {
    words[half / 2] |= uint64_t{hash_out(pool[half % pool.size()])} << (32 * (half % 2));
  }
  return words;
}

// Uniform in [0, largest], by masking and rejection.
template <class Draw>
uint32_t masked(uint32_t largest, const Draw& draw) {
  if (largest == 0) return 0;
  const auto mask = static_cast<uint32_t>((uint64_t{1} << std::bit_width(largest)) - 1);
  uint32_t value = draw() & mask;
  while (value > largest) value = draw() & mask;
  return value;
}

}  // namespace

NumpyGenerator::NumpyGenerator(uint64_t seed) {
  const std::array<uint64_t, 4> words = expand_seed(seed);
  increment_ = (Uint128{words[2]} << 64 | words[3]) << 1 | 1;
  state_ = increment_ + (Uint128{words[0]} << 64 | words[1]);
  next_word();
}

uint64_t NumpyGenerator::next_word() {
  state_ = state_ * (Uint128{0x2360ed051fc65da4} << 64 | 0x4385df649fccf645) + increment_;
  return std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
}

uint32_t NumpyGenerator::next_half() {
  half_left_ = !half_left_;
  if (!half_left_) return word_ >> 32;
  word_ = next_word();
  return static_cast<uint32_t>(word_);
}

uint32_t NumpyGenerator::up_to(uint32_t largest) {
  return masked(largest, [this] { return next_half(); });
}

double NumpyGenerator::uniform() { return static_cast<double>(next_word() >> 11) * 0x1p-53; }

int64_t NumpyRandomState::below(int64_t count) {
  return masked(count - 1, [this] { return random_(); });
}

std::vector<int64_t> NumpyRandomState::permutation(int64_t count) {
  std::vector<int64_t> order = identity_permutation(count);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

std::vector<int64_t> identity_permutation(int64_t count) {
  SHARDFIT_ASSERT(count >= 0 && count <= std::numeric_limits<uint32_t>::max());
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int64_t> torch_permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order = identity_permutation(count);
  std::mt19937 random(static_cast<uint32_t>(seed));
  for (int64_t i = 0; i + 1 < count; ++i) std::swap(order[i], order[i + random() % (count - i)]);
  return order;
}

std::vector<int64_t> numpy_permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order = identity_permutation(count);
  NumpyGenerator random(seed);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.up_to(i)]);
  return order;
}

}  // namespace shardfit
