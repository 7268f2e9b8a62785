// All the code that needs CUDA's own libraries. Kernels are reached through ATen's dispatcher, from ops/.
#pragma once

#include <memory>

#include "comm/rendezvous.h"
#include "device/backend.h"

namespace shardfit {

// Also makes `device` the calling thread's current one.
std::unique_ptr<Backend> make_cuda_backend(int device, Bytes taken_by_others);

// On the calling thread's current device, among two ranks or more.
std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous);

}  // namespace shardfit
