// Starts the ranks of one machine, sees that a failure is reported once, and restarts them.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>

#include "launch/world.h"

namespace shardfit {

// Reports an error and ends the process there and then. A rank that fails must not unwind: its threads may be waiting
// for other ranks, which would also report the closed connections before the cause.
using FailRank = std::function<void(const std::exception&)>;

struct Supervision {
  int max_restarts = 0;
  std::int64_t silence_seconds = 60;
};

// Runs `body` in `ranks` forked processes, or in this one if there is one rank and no restart, and returns the exit
// status. Signals are passed on. The first failure stops all ranks of this node; unless it is final, or a stop was
// asked for, they are then started again with the next World::attempt.
// The caller has no other thread, and has loaded neither libtorch nor CUDA.
// Every one of `nodes` must start the same number: node n has the ranks from n * `ranks`, and rank 0 serves the store.
int launch_ranks(const Nodes& nodes, int ranks, const std::function<void(const World&, const FailRank&)>& body,
                 const Supervision& supervision = {});

// The FailRank of a process that another launcher started, or that is alone.
[[noreturn]] void fail_rank(const World& world, const std::exception& error);

}  // namespace shardfit
