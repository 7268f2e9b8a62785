#include "data/shuffle.h"

#include <array>
#include <bit>
#include <limits>
#include <numeric>
#include <random>

#include "base/error.h"

namespace shardfit {
namespace {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;
__extension__ using Uint128 = unsigned __int128;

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

// PCG XSL-RR 128/64, which NumPy hands out in halves, the low one first.
class Pcg64 {
 public:
  explicit Pcg64(uint64_t seed) {
    const std::array<uint64_t, 4> words = expand_seed(seed);
    increment_ = wide(words[2], words[3]) << 1 | 1;
    state_ = increment_ + wide(words[0], words[1]);
    advance();
  }

  // Uniform in [0, largest], by masking and rejection.
  uint32_t up_to(uint32_t largest) {
    const auto mask = static_cast<uint32_t>((uint64_t{1} << std::bit_width(largest)) - 1);
    uint32_t value = next() & mask;
    while (value > largest) value = next() & mask;
    return value;
  }

 private:
  static constexpr Uint128 wide(uint64_t high, uint64_t low) { return Uint128{high} << 64 | low; }

  void advance() { state_ = state_ * wide(0x2360ed051fc65da4, 0x4385df649fccf645) + increment_; }

  uint32_t next() {
    half_left_ = !half_left_;
    if (!half_left_) return output_ >> 32;
    advance();
    output_ = std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
    return static_cast<uint32_t>(output_);
  }

  Uint128 state_ = 0;
  Uint128 increment_ = 0;
  uint64_t output_ = 0;
  bool half_left_ = false;
};

std::vector<int64_t> identity(int64_t count) {
  SHARDFIT_ASSERT(count >= 0 && count <= std::numeric_limits<uint32_t>::max());
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace

std::vector<int64_t> torch_permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order = identity(count);
  std::mt19937 random(static_cast<uint32_t>(seed));
  for (int64_t i = 0; i + 1 < count; ++i) std::swap(order[i], order[i + random() % (count - i)]);
  return order;
}

std::vector<int64_t> numpy_permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order = identity(count);
  Pcg64 random(seed);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.up_to(i)]);
  return order;
}

}  // namespace shardfit
