#include "comm/rendezvous.h"

#include <fmt/core.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"

namespace shardfit {

Rendezvous::Rendezvous(World world, std::chrono::seconds timeout) : world_(std::move(world)), timeout_(timeout) {
  if (world_.size == 1) return;
  c10d::TCPStoreOptions options;
  options.port = world_.port;
  options.isServer = world_.rank == 0 && !world_.launcher_serves_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  if (options.isServer) options.masterListenFd = world_.listener;
  try {
    store_ = c10::make_intrusive<c10d::TCPStore>(world_.address, options);
    claim_place();
  } catch (const c10::Error& error) {
    throw RunError(fmt::format("rank {} cannot meet the others at {}:{}: {} Check MASTER_ADDR and MASTER_PORT.",
                               world_.rank, world_.address, world_.port, error.what_without_backtrace()));
  }
}

// Nodes that were started by hand can disagree, and would then wait for each other until the timeout.
void Rendezvous::claim_place() {
  const auto keys = store("world");
  const std::string size = std::to_string(world_.size);
  if (world_.rank == 0) keys->set("size", size);
  if (const std::string first = keys->get_to_str("size"); first != size) {
    throw UserError(fmt::format(
        "this node counts {} ranks in all, but the first node {}. Give every node the same NNODES and --nproc.", size,
        first));
  }
  if (keys->add(std::to_string(world_.rank), 1) > 1) {
    throw UserError(
        fmt::format("two processes both claim to be rank {}. Give each node its own NODE_RANK.", world_.rank));
  }
}

Rendezvous::~Rendezvous() = default;

c10::intrusive_ptr<c10d::Store> Rendezvous::store(const std::string& name) const {
  return c10::make_intrusive<c10d::PrefixStore>(fmt::format("shardfit/{}/{}", world_.attempt, name), store_);
}

std::vector<std::string> Rendezvous::share(const std::string& text) {
  if (world_.size == 1) return {text};
  const auto keys = store(fmt::format("share{}", shared_++));
  std::vector<std::string> names;
  names.reserve(world_.size);
  for (int rank = 0; rank < world_.size; ++rank) names.push_back(std::to_string(rank));
  try {
    keys->set(names[world_.rank], text);
    std::vector<std::string> texts;
    for (const auto& bytes : keys->multiGet(names)) texts.emplace_back(bytes.begin(), bytes.end());
    return texts;
  } catch (const c10::Error& error) {
    throw RunError(fmt::format("rank {} did not hear from all {} ranks: {} Look for the error of one that ended.",
                               world_.rank, world_.size, error.what_without_backtrace()));
  }
}

}  // namespace shardfit
