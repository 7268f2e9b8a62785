// Asks the NVIDIA driver which GPUs there are, without starting CUDA in this process.
#pragma once

#include <string>
#include <vector>

#include "base/units.h"

namespace shardfit {

struct Gpu {
  std::string name;  // "NVIDIA H100 80GB HBM3"
  int compute_capability = 0;
  Bytes total;
  Bytes free;  // The total where NVML does not say, as for a MIG instance without privileges.
};

struct GpuProbe {
  std::vector<Gpu> gpus;  // In CUDA's order, so CUDA_VISIBLE_DEVICES holds.
  std::string problem;    // Why there is none.
  int cuda_major = 0;     // The newest CUDA that the driver runs; 0 if it does not say.
};

// The driver is loaded in a forked child, because a process that has called it cannot pass CUDA on to its own
// children. No context is made, so no memory is taken on any card.
GpuProbe probe_gpus(const std::string& cuda_library, const std::string& nvml_library);

// With this machine's driver, once for the process and the ranks that it forks.
const GpuProbe& visible_gpus();

}  // namespace shardfit
