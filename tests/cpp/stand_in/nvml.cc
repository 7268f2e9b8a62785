// libnvidia-ml, whose header no wheel has. 0 is success.
#include <cstdint>
#include <filesystem>

#include "stand_in/card.h"

namespace stand_in {

struct NvmlMemory {
  std::uint64_t total;
  std::uint64_t free;
  std::uint64_t used;
};

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char*, const void** handle) {
  *handle = &settings();
  return 0;
}

// Its total includes what the driver keeps for itself, and so is larger than CUDA's.
int nvmlDeviceGetMemoryInfo(const void*, NvmlMemory* memory) {
  constexpr std::uint64_t kKept = std::uint64_t{479} << 20;
  const std::uint64_t offered = settings().card_bytes;
  const bool first_time = std::filesystem::create_directory(settings().folder / "asked");
  const std::uint64_t taken = first_time ? 0 : settings().neighbour_bytes;
  *memory = {offered + kKept, offered - taken, kKept + taken};
  return 0;
}

}  // extern "C"

}  // namespace stand_in
