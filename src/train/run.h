// A rank's life, from meeting the others to the saved model. The engine modules differ only in what they pass here.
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

// Returns only if the job is done. A failure, or a stop that a signal asked for, ends the process.
void run_rank(const RankRequest& request, const Platform& platform);

}  // namespace shardfit
