#include "device/memory.h"

#include <algorithm>

#include "base/error.h"
#include "device/offload_file.h"

namespace shardfit {

Memory::Memory(Backend& backend, const std::vector<BufferRequest>& requests, const Path& offload_folder,
               const std::vector<SharedBuffer>& shared) {
  for (const auto& [name, bytes] : shared) {
    shared_[name] = bytes;
    checked_ranges_.emplace_back(Tier::kDevice, bytes.const_data_ptr(), Bytes{bytes.numel()});
  }
  std::map<Tier, Bytes> used;
  for (const auto& [name, tier, size] : requests) {
    if (tier == Tier::kDevice && is_shared(name)) continue;
    const bool is_new = extents_.insert({{name, tier}, {used[tier], size}}).second;
    SHARDFIT_ASSERT(is_new);
    used[tier] += size;
  }
  if (used[Tier::kDisk].count > 0) file_ = create_offload_file(offload_folder, used[Tier::kDisk]);
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    used[tier] = std::max(used[tier], Bytes{4096});  // Empty buffers are views of an arena too.
    arenas_[tier] = backend.allocate(tier, used[tier]);
    checked_ranges_.emplace_back(tier, arenas_[tier].const_data_ptr(), used[tier]);
  }
}

Memory::Extent Memory::extent(std::string_view name, Tier tier) const {
  const auto found = extents_.find({name, tier});
  return found == extents_.end() ? Extent{} : found->second;
}

Tensor Memory::buffer(std::string_view name, at::ScalarType type, Tier tier) const {
  if (tier == Tier::kDevice && is_shared(name)) return shared_.at(name).view(type);
  const auto [offset, size] = extent(name, tier);
  return arenas_.at(tier).view(type).narrow(0, offset.count / static_cast<int64_t>(at::elementSize(type)),
                                            size.count / static_cast<int64_t>(at::elementSize(type)));
}

TieredArray Memory::array(std::string_view name, at::ScalarType type) const {
  const auto [offset, size] = extent(name, Tier::kDisk);
  return {buffer(name, type), buffer(name, type, Tier::kHost), {file_ ? &*file_ : nullptr, offset, size}};
}

}  // namespace shardfit
