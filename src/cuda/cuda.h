// All the code that needs CUDA's own libraries. ops/ reaches ATen's kernels through its dispatcher, and ours through
// cuda/gpu.h.
#pragma once

#include <memory>

#include "comm/rendezvous.h"
#include "device/backend.h"

namespace shardfit {

// Also makes `device` the calling thread's current one, and installs the fused kernels.
std::unique_ptr<Backend> make_cuda_backend(int device, Bytes taken_by_others);

// Gives back what ATen keeps for reuse: freed temporaries and cuBLAS's workspaces. No op may be running.
void release_library_memory();

// On the calling thread's current device, among two ranks or more.
std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous);

}  // namespace shardfit
