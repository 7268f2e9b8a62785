#include "support/emulated_gpu.h"

namespace shardfit::ops::test {

fused::Gpu* emulated_gpu() {
  static fused::EmulatedGpu gpu;
  return &gpu;
}

}  // namespace shardfit::ops::test
