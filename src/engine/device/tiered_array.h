// A flat array whose first elements are on the device, the next on the host, and the rest on disk. A view: owns
// nothing.
#pragma once

#include <vector>

#include "base/files.h"
#include "device/tensor.h"

namespace shardfit {

// Elements from `begin` up to `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
};

// The elements in both. Its size is 0 if there are none.
Range overlap(Range a, Range b);

// `range` in parts of at most `size` elements.
std::vector<Range> chunks_of(Range range, int64_t size);

inline Tensor slice(const Tensor& flat, Range range) { return flat.narrow(0, range.begin, range.size()); }

class TieredArray {
 public:
  struct DiskExtent {
    const File* file = nullptr;
    Bytes offset;
    Bytes size;
  };

  TieredArray(Tensor device, Tensor host, DiskExtent disk);

  at::ScalarType type() const { return device_.scalar_type(); }
  int64_t size() const { return range_of(Tier::kDisk).end; }
  Range range_of(Tier tier) const;
  bool holds(Tier tier, Range range) const { return overlap(range, range_of(tier)).size() == range.size(); }

  // Elements that the device or the host holds.
  Tensor view(Tier tier, Range range) const;

  // Elements that the disk holds, from or to host memory. These block.
  void read(Range range, const Tensor& into) const;
  void write(Range range, const Tensor& from) const;

 private:
  Bytes file_offset(Range range) const;

  Tensor device_;
  Tensor host_;
  DiskExtent disk_;
};

}  // namespace shardfit
