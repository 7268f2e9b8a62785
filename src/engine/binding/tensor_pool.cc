#include "binding/tensor_pool.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

namespace shardfit {
namespace {

constexpr Bytes kLeastPooled{512 << 10};
constexpr Bytes kMostSpare = mib(512);  // Serves a layer's tensors. The logits of a long batch must not stay.

class PagePool {
 public:
  // Null if the system has none.
  void* take(Bytes wanted) {
    const int64_t size = round_up(wanted.count, sysconf(_SC_PAGESIZE));
    const std::lock_guard lock(mutex_);
    Block block = take_spare(size);
    if (block.start == nullptr) block = map(size);
    if (block.start == MAP_FAILED) return nullptr;
    sizes_[block.start] = block.size;
    in_use_ += block.size;
    peak_ = std::max(peak_, in_use_);
    return block.start;
  }

  // False if it is not the pool's.
  bool give_back(void* start) {
    const std::lock_guard lock(mutex_);
    const auto found = sizes_.find(start);
    if (found == sizes_.end()) return false;
    const int64_t size = found->second;
    sizes_.erase(found);
    in_use_ -= size;
    spare_ += size;
    spares_.insert(size > kMostSpare.count / 4 ? spares_.begin() : spares_.end(), {start, size});
    shrink_to(kMostSpare.count);
    return true;
  }

  void forget_peak() {
    const std::lock_guard lock(mutex_);
    shrink_to(0);
    peak_ = in_use_;
  }

  Bytes in_use() {
    const std::lock_guard lock(mutex_);
    return {in_use_};
  }

  std::mutex& mutex() { return mutex_; }

 private:
  struct Block {
    void* start = nullptr;
    int64_t size = 0;
  };

  Block remove(std::list<Block>::const_iterator spare) {
    const Block block = *spare;
    spare_ -= block.size;
    spares_.erase(spare);
    return block;
  }

  // The newest that wastes little, since the caches may still have it.
  Block take_spare(int64_t size) {
    const auto found = std::find_if(spares_.rbegin(), spares_.rend(), [size](const Block& spare) {
      return spare.size >= size && spare.size <= size + size / 16;
    });
    return found == spares_.rend() ? Block{} : remove(std::prev(found.base()));
  }

  // Where a spare block must go to make room, its pages serve again, and need no faults.
  Block map(int64_t size) {
    const int64_t room = std::max<int64_t>(peak_ - in_use_ - size, 0);
    if (spare_ > room) {
      const Block old = remove(
          std::ranges::min_element(spares_, {}, [size](const Block& spare) { return std::abs(spare.size - size); }));
      shrink_to(room);
      if (void* moved = mremap(old.start, old.size, size, MREMAP_MAYMOVE); moved != MAP_FAILED) return {moved, size};
      munmap(old.start, old.size);
    }
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) madvise(start, size, MADV_HUGEPAGE);
    return {start, size};
  }

  void shrink_to(int64_t spare) {
    while (spare_ > spare) {
      const Block first = remove(spares_.begin());
      munmap(first.start, first.size);
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, int64_t> sizes_;  // Of the blocks in use. All counts are bytes.
  std::list<Block> spares_;                   // The first goes first: the largest, and then the oldest.
  int64_t in_use_ = 0;
  int64_t spare_ = 0;
  int64_t peak_ = 0;
};

// Never destroyed: tensors are freed until the process ends.
PagePool& page_pool() {
  static auto* const pool = new PagePool;
  return *pool;
}

class PoolAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t count) override {
    const Bytes size{static_cast<int64_t>(count)};
    void* start = size >= kLeastPooled && size < gib(1 << 20) ? page_pool().take(size) : nullptr;
    if (start == nullptr) return c10::GetDefaultCPUAllocator()->allocate(count);  // It also reports a failure.
    c10::profiledCPUMemoryReporter().New(start, count);
    return {start, start, &release, at::Device(at::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t count) const override { default_copy_data(to, from, count); }

 private:
  // oneDNN frees through raw_deleter(), whichever allocator its memory came from.
  static void release(void* start) {
    c10::profiledCPUMemoryReporter().Delete(start);
    if (!page_pool().give_back(start)) c10::GetDefaultCPUAllocator()->raw_deallocate(start);
  }
};

}  // namespace

void install_tensor_pool() {
  const auto unlock = [] { page_pool().mutex().unlock(); };
  pthread_atfork([] { page_pool().mutex().lock(); }, unlock, unlock);  // A data loader forks its workers.
  c10::SetCPUAllocator(new PoolAllocator);
}

// torch's own allocator keeps no count.
Bytes heap_in_use() {
  const auto heap = mallinfo2();
  return Bytes{static_cast<int64_t>(heap.uordblks + heap.hblkhd)} + page_pool().in_use();
}

void return_free_memory() {
  page_pool().forget_peak();
  malloc_trim(0);
}

}  // namespace shardfit
