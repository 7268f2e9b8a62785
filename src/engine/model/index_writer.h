// Appends lists of indices to a host buffer, and gives their future views on the device.
#pragma once

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "device/tensor.h"

namespace shardfit {

using Indices = std::vector<int32_t>;

class IndexWriter {
 public:
  IndexWriter(const Tensor& host, const Tensor& device) : host_(host), device_(device) {}

  Tensor put(const Indices& values) {
    const int64_t begin = used_;
    used_ += std::ssize(values);
    SHARDFIT_ASSERT(used_ <= device_.numel());
    std::ranges::copy(values, host_.data_ptr<int32_t>() + begin);
    return device_.narrow(0, begin, std::ssize(values));
  }

  Tensor put_any(const Indices& values) { return values.empty() ? Tensor() : put(values); }

  int64_t used() const { return used_; }

 private:
  const Tensor& host_;
  const Tensor& device_;
  int64_t used_ = 0;
};

}  // namespace shardfit
