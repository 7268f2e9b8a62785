#include "stand_in/card.h"

#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "stand_in/ledger.h"

namespace stand_in {
namespace {

constexpr int64_t kMib = 1 << 20;
constexpr int64_t kDriverPage = 2 * kMib;  // What the driver rounds a large allocation up to.

struct Region {
  std::size_t size;
  Place place;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Region> regions;  // By their start. They do not overlap.
  int64_t used = 0;
  int64_t peak = 0;
};

std::atomic<int> used_card = -1;

Memory& memory() { return lasting<Memory>(); }

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

int64_t number(const char* name, int64_t otherwise) {
  return std::stoll(variable(name, std::to_string(otherwise).c_str()));
}

int64_t rounded(std::size_t size) { return (static_cast<int64_t>(size) + kDriverPage - 1) / kDriverPage * kDriverPage; }

// The last region that overlaps these bytes, or the end. The caller holds the mutex.
auto last_overlap(const char* first, std::size_t size) {
  auto& regions = memory().regions;
  auto found = regions.lower_bound(first + size);
  if (found == regions.begin()) return regions.end();
  --found;
  return found->first + found->second.size > first ? found : regions.end();
}

// Returns its size, or 0 if no such region starts there.
std::size_t forget(const void* address, Place place) {
  const std::lock_guard lock(memory().mutex);
  const auto found = memory().regions.find(static_cast<const char*>(address));
  if (found == memory().regions.end() || found->second.place != place) return 0;
  const std::size_t size = found->second.size;
  memory().regions.erase(found);
  return size;
}

}  // namespace

Settings::Settings()
    : folder(variable("STAND_IN_FOLDER", "")),
      cards(static_cast<int>(number("STAND_IN_CARDS", 1))),
      name(variable("STAND_IN_NAME", "NVIDIA H100 80GB HBM3")),
      capability(static_cast<int>(number("STAND_IN_CAPABILITY", 90))),
      card_bytes(number("STAND_IN_CARD_BYTES", 81'080 * kMib)),
      context_bytes(number("STAND_IN_CONTEXT_BYTES", 600 * kMib)),
      communicator_bytes(number("STAND_IN_COMMUNICATOR_BYTES", 300 * kMib)),
      neighbour_bytes(number("STAND_IN_NEIGHBOUR_BYTES", 0)),
      registration_bytes(number("STAND_IN_REGISTRATION_BYTES", 512 * 1024 * kMib)) {
  if (folder.empty()) fail("STAND_IN_FOLDER is not set");
}

// In a domain that no machine has, so that nothing is found for it in /sys.
std::string bus_id_of(int card) { return "FFFF:" + std::to_string(10 + card) + ":00.0"; }

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return settings().capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return settings().capability % 10;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 227 * 1024;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 228 * 1024;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    default:
      return 0;
  }
}

void use_card(int card) {
  int earlier = -1;
  if (used_card.compare_exchange_strong(earlier, card)) {
    if (!take_bytes(settings().neighbour_bytes + settings().context_bytes)) fail("the card has no room for a context");
  } else if (earlier != card) {
    fail("the process of card " + std::to_string(earlier) + " makes a context on card " + std::to_string(card));
  }
  thread_card = card;
  thread_has_context = true;
}

int card_in_use() { return used_card; }

bool take_bytes(int64_t size) {
  const std::lock_guard lock(memory().mutex);
  if (memory().used + size > settings().card_bytes) return false;
  memory().peak = std::max(memory().peak, memory().used += size);
  return true;
}

int64_t free_bytes() {
  const std::lock_guard lock(memory().mutex);
  return settings().card_bytes - memory().used;
}

int64_t peak_bytes() {
  const std::lock_guard lock(memory().mutex);
  return memory().peak;
}

void* allocate(std::size_t size) {
  if (!take_bytes(rounded(size))) return nullptr;
  // With a gap behind it, so that bytes past its end belong to no other allocation.
  void* address = mmap(nullptr, size + kDriverPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) fail("no address space is left");
  const std::lock_guard lock(memory().mutex);
  memory().regions[static_cast<const char*>(address)] = {size, Place::kDevice};
  return address;
}

void release(void* address) {
  const std::size_t size = forget(address, Place::kDevice);
  if (size == 0) fail("cudaFree is given what is no allocation");
  munmap(address, size + kDriverPage);
  take_bytes(-rounded(size));
}

bool pin(const void* address, std::size_t size) {
  const auto* first = static_cast<const char*>(address);
  const std::lock_guard lock(memory().mutex);
  if (static_cast<int64_t>(size) >= settings().registration_bytes) return false;
  if (last_overlap(first, size) != memory().regions.end()) return false;
  memory().regions[first] = {size, Place::kPinned};
  return true;
}

bool unpin(const void* address) { return forget(address, Place::kPinned) > 0; }

Place place_of(const void* address, std::size_t size, std::string_view user) {
  const auto* first = static_cast<const char*>(address);
  const std::lock_guard lock(memory().mutex);
  const auto found = last_overlap(first, size);
  if (found == memory().regions.end()) return Place::kPageable;
  const auto& [start, region] = *found;
  if (first < start || first + size > start + region.size) {
    fail(std::string(user) + " of " + std::to_string(size) + " bytes crosses the border of " +
         (region.place == Place::kDevice ? "an allocation" : "a registration"));
  }
  return region.place;
}

void require_on_device(const void* address, std::size_t size, std::string_view user) {
  if (size > 0 && place_of(address, size, user) != Place::kDevice) fail(std::string(user) + " is given host memory");
}

}  // namespace stand_in
