// A rank's named buffers, allocated once: one arena for each tier.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "device/backend.h"
#include "device/tier_check.h"
#include "device/tiered_array.h"

namespace shardfit {

struct BufferRequest {
  std::string_view name;  // A literal.
  Tier tier = Tier::kDevice;
  Bytes size;  // A multiple of 4096.
};

// Stands in for the device buffer of that name: bytes that other ranks map too. It may be longer than the request.
struct SharedBuffer {
  std::string_view name;  // A literal.
  Tensor bytes;
};

class Memory {
 public:
  // All of it is zeroed and really there on return, so a shortage shows now and not hours into a run.
  Memory(Backend& backend, const std::vector<BufferRequest>& requests, const Path& offload_folder,
         const std::vector<SharedBuffer>& shared = {});

  bool is_shared(std::string_view name) const { return shared_.contains(name); }

  // A flat view of a device or host buffer. Empty if none of that name was asked for.
  Tensor buffer(std::string_view name, at::ScalarType type, Tier tier = Tier::kDevice) const;

  // The buffers of that name in all tiers, as one array.
  TieredArray array(std::string_view name, at::ScalarType type) const;
  TieredArray array(std::string_view name, DType type) const { return array(name, scalar_type(type)); }

 private:
  struct Extent {
    Bytes offset;
    Bytes size;
  };
  Extent extent(std::string_view name, Tier tier) const;

  std::map<std::pair<std::string_view, Tier>, Extent> extents_;
  std::map<Tier, Tensor> arenas_;
  std::map<std::string_view, Tensor> shared_;
  std::deque<TierRange> checked_ranges_;
  std::optional<File> file_;
};

// The `rows` x `columns` matrix that starts `offset` elements into a flat tensor.
inline Tensor matrix_at(const Tensor& flat, int64_t offset, int64_t rows, int64_t columns) {
  return flat.narrow(0, offset, rows * columns).view({rows, columns});
}

}  // namespace shardfit
