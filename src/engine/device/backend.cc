#include "device/backend.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "device/shared_pages.h"
#include "device/tiered_array.h"

namespace shardfit {
namespace {

constexpr int64_t kPageBytes = 4096;

// Anonymous and shared pages. Mapped files are left out, because the kernel can drop them, and so are the shared
// pages of other ranks.
Bytes held_by_process() {
  std::map<std::string, int64_t> kib;
  std::ifstream status("/proc/self/status");
  for (std::string name, rest; status >> name && std::getline(status, rest);) {
    if (name == "VmHWM:" || name.starts_with("Rss")) kib[name] = std::stoll(rest);
  }
  // The kernel keeps a high-water mark only for all pages together. It reveals peaks between two of these calls.
  return Bytes{1024} * std::max(kib["RssAnon:"] + kib["RssShmem:"], kib["VmHWM:"] - kib["RssFile:"]) -
         SharedPages::visited();
}

// On all the rank's cores, since the kernel zeroes each page. Not through OpenMP, whose idle team would stay.
void touch_pages(volatile char* pages, Bytes size) {
  const int64_t share = round_up(ceil_div(size.count, at::get_num_threads()), mib(64).count);
  std::vector<std::jthread> threads;
  for (const Range part : chunks_of({0, size.count}, share)) {
    threads.emplace_back([=] {
      for (int64_t at = part.begin; at < part.end; at += kPageBytes) pages[at] = 0;
    });
  }
}

class CpuBackend : public Backend {
 public:
  void attach_thread(bool /*device_queue*/) override {}
  std::unique_ptr<DeviceMarker> mark(bool /*timed*/) override { return nullptr; }
  Tensor allocate(Tier /*tier*/, Bytes size) override { return map_pages(size); }
  Bytes measured_peak() override { return peak_ = std::max(peak_, held_by_process()); }

 private:
  Bytes peak_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

Tensor map_pages(Bytes size) {
  void* pages = mmap(nullptr, size.count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw DoesNotFit(fmt::format("cannot allocate {} of RAM: {}. Give a lower --device-memory or --host-memory.",
                                 format_bytes(size), system_error_text()));
  }
  madvise(pages, size.count, MADV_HUGEPAGE);  // Advice: it is no error if the kernel has none.
  touch_pages(static_cast<char*>(pages), size);
  return at::from_blob(
      pages, {size.count}, [size](void* mapped) { munmap(mapped, size.count); }, at::kByte);
}

}  // namespace shardfit
