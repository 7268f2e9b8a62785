// All that the two engine modules differ in: their device, and how their ranks connect.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/rendezvous.h"
#include "device/backend.h"
#include "launch/engine.h"

namespace shardfit {

// What decides which ops a job runs, and in which variants.
struct OpUse {
  const ModelSpec& spec;
  const Tuning& tuning;
  DType compute;
  std::optional<DType> gradient;  // Empty if nothing is trained.
};

struct Platform {
  std::function<std::unique_ptr<Backend>(const World&, const RankHardware&)> backend;
  std::function<std::unique_ptr<Collectives>(const Rendezvous&)> connect;  // Called for two ranks or more.
  // May be empty. Tries out the ops that the job uses, before any memory is taken. Throws RunError.
  std::function<void(const RankHardware&, const OpUse&)> check_ops;
  // Empty for CPUs. What the rank's card has free, if the driver says. Called before `backend`.
  std::function<std::optional<Bytes>(const World&)> free_memory;
};

// That of the module which holds the caller. Defined in train/main.cc and in cuda/main.cc.
const Platform& module_platform();

}  // namespace shardfit
