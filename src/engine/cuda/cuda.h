// All the code that needs CUDA's own libraries. ops/ reaches ATen's kernels through its dispatcher, and ours through
// cuda/gpu.h.
#pragma once

#include <memory>

#include "comm/rendezvous.h"
#include "device/backend.h"
#include "hardware/hardware.h"

namespace shardfit {

// On the card of the local rank. Also makes that the calling thread's current one, and installs the fused kernels.
std::unique_ptr<Backend> make_cuda_backend(const World& world, const RankHardware& card);

// Gives back what ATen keeps for reuse: freed temporaries and cuBLAS's workspaces. No op may be running.
void release_library_memory();

// On the calling thread's current device, among two ranks or more.
std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous);

}  // namespace shardfit
