#include "device/tier_check.h"

#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <stdexcept>
#include <string>

namespace shardfit {
namespace {

struct Known {
  const void* end;
  Tier tier;
};

std::shared_mutex ranges_mutex;
std::map<const void*, Known> ranges;  // By first address.
thread_local std::optional<Tier> thread_tier;

}  // namespace

TierRange::TierRange(Tier tier, const void* begin, Bytes size) : begin_(begin) {
  const std::unique_lock lock(ranges_mutex);
  ranges[begin] = {static_cast<const char*>(begin) + size.count, tier};
}

TierRange::~TierRange() {
  const std::unique_lock lock(ranges_mutex);
  ranges.erase(begin_);
}

void set_thread_tier(Tier tier) { thread_tier = tier; }

void check_operands(const char* op, std::initializer_list<const at::Tensor*> operands) {
  if (!thread_tier) return;
  const std::shared_lock lock(ranges_mutex);
  for (const at::Tensor* operand : operands) {
    if (!operand->defined() || operand->numel() == 0) continue;
    const void* address = operand->const_data_ptr();
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) continue;
    const Known& range = (--after)->second;
    if (address < range.end && range.tier != *thread_tier) {
      throw std::logic_error(std::string(op) + " was given " + std::string(name_of(range.tier)) + " memory on a " +
                             std::string(name_of(*thread_tier)) + " stream. This is a bug in shardfit.");
    }
  }
}

}  // namespace shardfit
