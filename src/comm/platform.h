// All that the two engine modules differ in: their device, and how their ranks connect.
#pragma once

#include <functional>
#include <memory>

#include "comm/rendezvous.h"
#include "device/backend.h"
#include "launch/engine.h"

namespace shardfit {

struct Platform {
  std::function<std::unique_ptr<Backend>(const World&, const RankHardware&)> backend;
  std::function<std::unique_ptr<Collectives>(const Rendezvous&)> connect;  // Called for two ranks or more.
  // May be empty. Tries the ops out in the job's type before any memory is taken. Throws RunError.
  std::function<void(const RankHardware&, DType compute)> check_ops;
};

// That of the module which holds the caller. Defined in train/main.cc and in cuda/main.cc.
const Platform& module_platform();

}  // namespace shardfit
