// Measures what ATen allocates on the CPU.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <functional>
#include <mutex>

#include "base/units.h"

namespace shardfit::ops::test {

class AllocationProbe : c10::Allocator {
 public:
  // The most bytes that `action` held at one time. It must keep nothing that it allocates.
  static int64_t peak_of(const std::function<void()>& action) {
    AllocationProbe probe;
    action();
    return probe.peak_;
  }

 private:
  struct Block {
    AllocationProbe* probe;
    c10::DataPtr data;
    int64_t size;
  };

  AllocationProbe() { c10::SetCPUAllocator(this); }
  ~AllocationProbe() override { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

  c10::DataPtr allocate(std::size_t size) override {
    auto* block = new Block{this, c10::GetDefaultCPUAllocator()->allocate(size), static_cast<int64_t>(size)};
    count(block->size);
    return {block->data.get(), block, release, c10::kCPU};
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->probe->count(-block->size);
  }

  void count(int64_t change) {
    const std::lock_guard lock(mutex_);
    held_ += change;
    peak_ = std::max(peak_, held_);
  }

  void copy_data(void* to, const void* from, std::size_t size) const override { default_copy_data(to, from, size); }

  std::mutex mutex_;
  int64_t held_ = 0;
  int64_t peak_ = 0;
};

}  // namespace shardfit::ops::test
