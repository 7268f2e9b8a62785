#include "comm/rendezvous.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/line.h"
#include "base/log.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;

constexpr auto kOldStoreLingers = 30s;

// NCCL's sockets for setting up would otherwise listen on the first other interface, or on the one that a cluster names
// for all its jobs. No tensor goes through them within a machine.
void keep_nccl_on_loopback() {
  setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/1);
  for (const char* address : {"NCCL_COMM_ID", "NCCL_RAS_ADDR", "NCCL_SOCKET_FAMILY"}) unsetenv(address);
}

// TCPStore by itself listens on all addresses. It takes the descriptor over.
int listen_on_loopback(const World& world) {
  if (world.local_size < world.size) {
    log_note("the ranks meet on loopback, so all must be on this machine. For others, set MASTER_ADDR to its address.");
  }
  const Listener listener(/*loopback_only=*/true, world.port);
  return fcntl(listener.socket.descriptor(), F_DUPFD_CLOEXEC, 0);
}

}  // namespace

Rendezvous::Rendezvous(World world, std::chrono::seconds timeout) : world_(std::move(world)), timeout_(timeout) {
  if (world_.size == 1) return;
  meet();
  // Node 0 may call itself localhost where the others give its address. The launcher's store is open to both.
  if (world_.launcher_serves_store && world_.local_size < world_.size) {
    world_.one_machine = std::ranges::count(share(world_.one_machine ? "loopback" : "network"), "network") == 0;
  }
  if (world_.one_machine) keep_nccl_on_loopback();
}

void Rendezvous::meet() {
  // Each node restarts by itself, and may find the store of the last attempt still there, or going.
  const bool may_be_early = world_.attempt != "0" && world_.rank != 0 && !world_.listener;
  const auto deadline = std::chrono::steady_clock::now() + (may_be_early ? kOldStoreLingers : 0s);
  for (;; std::this_thread::sleep_for(500ms)) {
    try {
      connect();
      if (claim_place()) return;
      if (std::chrono::steady_clock::now() < deadline) continue;
      throw UserError(
          fmt::format("two processes both claim to be rank {}. Give each node its own NODE_RANK.", world_.rank));
    } catch (const c10::Error& error) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      throw RunError(fmt::format("rank {} cannot meet the others at {}:{}: {} Check MASTER_ADDR and MASTER_PORT.",
                                 world_.rank, world_.address, world_.port, error.what_without_backtrace()));
    }
  }
}

void Rendezvous::connect() {
  c10d::TCPStoreOptions options;
  options.port = world_.port;
  options.isServer = world_.rank == 0 && !world_.launcher_serves_store;
  options.waitWorkers = false;
  options.timeout = timeout_;
  if (options.isServer && world_.one_machine) {
    options.masterListenFd = world_.listener ? *world_.listener : listen_on_loopback(world_);
  }
  const std::string host = world_.launcher_serves_store ? world_.address : world_.host_of_rank_0();
  store_ = c10::make_intrusive<c10d::TCPStore>(host, options);
  if (world_.launcher_serves_store) agree_on_session();
}

// torchrun's count of restarts will not do: a node that only follows another's restart does not raise its own.
// So each rank draws a ticket, and rank 0 writes a new number on all tickets until every rank has shown up under it.
void Rendezvous::agree_on_session() {
  const auto ticket = [](int64_t number) { return fmt::format("shardfit/ticket/{}", number); };
  if (world_.rank != 0) {
    session_ = std::stoll(store_->get_to_str(ticket(store_->add("shardfit/tickets", 1))));
    store("world")->add("present", 1);
    return;
  }
  session_ = store_->add("shardfit/sessions", 1);
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  for (int64_t answered = 0; store("world")->add("present", 0) < world_.size - 1; std::this_thread::sleep_for(10ms)) {
    const int64_t drawn = store_->add("shardfit/tickets", 0);
    while (answered < drawn) store_->set(ticket(++answered), std::to_string(session_));
    TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "Not all of them came within ddp_timeout.");
  }
}

// Nodes that were started by hand can disagree, and would then wait for each other until the timeout.
bool Rendezvous::claim_place() {
  const auto keys = store("world");
  const std::string size = std::to_string(world_.size);
  if (world_.rank == 0) keys->set("size", size);
  if (const std::string first = keys->get_to_str("size"); first != size) {
    throw UserError(fmt::format(
        "this node counts {} ranks in all, but the first node {}. Give every node the same NNODES and --nproc.", size,
        first));
  }
  return keys->add(std::to_string(world_.rank), 1) == 1;
}

Rendezvous::~Rendezvous() = default;

c10::intrusive_ptr<c10d::Store> Rendezvous::store(const std::string& name) const {
  return c10::make_intrusive<c10d::PrefixStore>(fmt::format("shardfit/{}/{}", session_, name), store_);
}

std::string Rendezvous::broadcast(const std::string& text) const {
  if (world_.size == 1) return text;
  const auto keys = store(fmt::format("share{}", shared_++));
  try {
    if (world_.rank != 0) return keys->get_to_str("0");
    keys->set("0", text);
    return text;
  } catch (const c10::Error& error) {
    throw LostTouch(fmt::format("rank {} lost touch with rank 0: {}", world_.rank, error.what_without_backtrace()));
  }
}

std::vector<std::string> Rendezvous::share(const std::string& text) const {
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
    throw LostTouch(fmt::format("rank {} did not hear from all {} ranks: {} Look for the error of one that ended.",
                                world_.rank, world_.size, error.what_without_backtrace()));
  }
}

}  // namespace shardfit
