#include "cuda/card.h"

#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>

#include <array>

#include "base/error.h"
#include "cuda/shared_library.h"

namespace shardfit {

std::string bus_id_of(int device) {
  std::array<char, 32> id{};
  C10_CUDA_CHECK(cudaDeviceGetPCIBusId(id.data(), id.size(), device));
  return id.data();
}

// No wheel has NVML's header. 0 is success.
std::optional<Bytes> free_memory_of(int device) try {
  struct {
    unsigned long long total, free, used;
  } memory{};
  void* card = nullptr;
  const SharedLibrary nvml("libnvidia-ml.so.1");
  if (nvml.function<int()>("nvmlInit_v2")() != 0 ||
      nvml.function<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2")(bus_id_of(device).c_str(), &card) !=
          0 ||
      nvml.function<int(void*, void*)>("nvmlDeviceGetMemoryInfo")(card, &memory) != 0) {
    return std::nullopt;
  }
  return Bytes{static_cast<int64_t>(memory.free)};
} catch (const RunError&) {
  return std::nullopt;
}

}  // namespace shardfit
