#include "device/shared_pages.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>

#include "base/error.h"

namespace shardfit {
namespace {

constexpr int64_t kSmallPage = 4096;
constexpr int64_t kHugePage = mib(2).count;
// MADV_COLLAPSE, from Linux 6.1. Shared memory ignores MADV_HUGEPAGE unless the administrator has said otherwise.
constexpr int kMakeHuge = 25;

std::atomic<int64_t> visited_bytes = 0;

// Returns 0, or the error's number. A page that is merely touched would report a shortage with SIGBUS.
int allocate_in(const File& file, Range bytes) {
  int result = EINTR;
  while (result == EINTR) result = posix_fallocate(file.descriptor(), bytes.begin, bytes.size());
  return result;
}

}  // namespace

std::optional<File> SharedPages::create_file(Bytes size) {
  File file(memfd_create("shardfit-state", MFD_CLOEXEC), "shared memory");
  if (file.descriptor() < 0 || ftruncate(file.descriptor(), size.count) != 0) return std::nullopt;
  return file;
}

std::unique_ptr<SharedPages> SharedPages::map(File file, Bytes size) {
  // A huge page must start on a multiple of its size both in the file and in the mapping.
  const std::size_t length = size.count + kHugePage;
  void* room = mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  void* start = room;
  std::size_t left = length;
  std::align(kHugePage, size.count, start, left);
  Tensor bytes = at::from_blob(
      start, {size.count}, [room, length](void* /*start*/) { munmap(room, length); }, at::kByte);
  if (mmap(start, size.count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.descriptor(), 0) == MAP_FAILED) {
    return nullptr;
  }
  return std::unique_ptr<SharedPages>(new SharedPages(std::move(file), std::move(bytes)));
}

SharedPages::~SharedPages() { visited_bytes -= visited_; }

int SharedPages::make_huge(int64_t first_byte) const {
  if (const int error = allocate_in(file_, Range{0, kSmallPage}.shifted(first_byte)); error != 0) return error;
  char* const page = static_cast<char*>(bytes_.data_ptr()) + first_byte;
  *static_cast<volatile char*>(page) = 0;  // An empty range is not made huge.
  return madvise(page, kHugePage, kMakeHuge) == 0 ? 0 : errno;
}

// Other errors say only that none is free at the moment, and the answer should be the same in every run.
bool SharedPages::can_be_huge() {
  std::optional<File> file = create_file({kHugePage});
  const std::unique_ptr<SharedPages> trial = file ? map(std::move(*file), {kHugePage}) : nullptr;
  return trial && trial->make_huge(0) != EINVAL;
}

// A huge page is taken by the process that owns its first byte.
void SharedPages::take(const std::vector<Range>& own) {
  std::vector<Range> pages;
  for (const Range range : own) {
    taken_ += range.size();
    for (int64_t first = round_up(range.begin, kHugePage); first < range.end; first += kHugePage) {
      pages.push_back({first, std::min(first + kHugePage, bytes_.numel())});
    }
  }
  std::atomic<int> error = 0;
  const auto back = [&](Range part) {
    for (int64_t i = part.begin; i < part.end; ++i) {
      const Range page = pages[i];
      if (page.size() == kHugePage && make_huge(page.begin) == 0) continue;
      if (const int result = allocate_in(file_, page); result != 0) error = result;
    }
  };
  {
    // On all the rank's cores, since the kernel zeroes each page.
    const int64_t share = std::max<int64_t>(ceil_div(std::ssize(pages), at::get_num_threads()), 32);
    std::vector<std::jthread> threads;
    for (const Range part : chunks_of({0, std::ssize(pages)}, share)) threads.emplace_back(back, part);
  }
  if (error != 0) {
    throw DoesNotFit(fmt::format("cannot allocate {} of RAM: {}. Give a lower --device-memory.", format_bytes({taken_}),
                                 std::generic_category().message(error)));
  }
}

void SharedPages::visit() {
  const volatile char* start = static_cast<const char*>(bytes_.const_data_ptr());
  for (int64_t at = 0; at < bytes_.numel(); at += kSmallPage) [[maybe_unused]] const char byte = start[at];
  visited_ = bytes_.numel() - taken_;
  visited_bytes += visited_;
}

Bytes SharedPages::visited() { return {visited_bytes}; }

}  // namespace shardfit
