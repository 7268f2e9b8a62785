#include "comm/neighbours.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <random>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace shardfit {
namespace {

using Futex = std::atomic<std::uint32_t>;

void wake(Futex& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

// Returns false if a whole second has passed.
bool sleep_while(const Futex& word, std::uint32_t value) {
  const timespec second{.tv_sec = 1, .tv_nsec = 0};
  return syscall(SYS_futex, &word, FUTEX_WAIT, value, &second, nullptr, 0) == 0 || errno != ETIMEDOUT;
}

bool copy_from(pid_t pid, std::uintptr_t address, void* into, std::size_t size) {
  for (std::size_t done = 0; done < size;) {  // One call moves at most 2 GiB.
    const iovec local{static_cast<char*>(into) + done, size - done};
    const iovec remote{reinterpret_cast<void*>(address + done), size - done};  // NOLINT(performance-no-int-to-ptr)
    const ssize_t copied = process_vm_readv(pid, &local, 1, &remote, 1, 0);
    if (copied <= 0) return false;
    done += copied;
  }
  return true;
}

Path link_to(pid_t pid, int descriptor) { return fmt::format("/proc/{}/fd/{}", pid, descriptor); }

std::string page_name(std::uint64_t token) { return fmt::format("shardfit-{:016x}", token); }

}  // namespace

struct Neighbours::Page {
  std::uint64_t token =
      0;  // Random. Tells the rank from whatever has its process id on another host or in a container.
  std::uintptr_t buffer = 0;
  Bytes size;
  Futex round = 0;  // Set after the two above.
  std::atomic<bool> left = false;
  alignas(64) Futex finished = 0;  // By all neighbours in all rounds.
};

struct Neighbours::Peer {
  int rank = 0;
  int node = 0;
  pid_t pid = 0;
  int descriptor = -1;         // Of its page, in its own process,
  std::uintptr_t address = 0;  // and where it has mapped that.
  std::uint64_t token = 0;
  Page* page = nullptr;

  ~Peer() {
    if (page != nullptr) munmap(page, sizeof(Page));
  }

  bool map(const File& file) {
    void* mapped = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
    if (mapped != MAP_FAILED) page = static_cast<Page*>(mapped);
    return page != nullptr;
  }

  bool alive() const {
    std::uint64_t found = 0;
    return copy_from(pid, address, &found, sizeof(found)) && found == token;
  }

  // The name is checked first, so that no other process's file is opened and no other's memory read.
  bool attach() {
    const Path link = link_to(pid, descriptor);
    std::error_code error;
    if (!std::filesystem::read_symlink(link, error).string().starts_with("/memfd:" + page_name(token))) return false;
    const int opened = open(link.c_str(), O_RDWR | O_CLOEXEC);
    return opened >= 0 && map(File(opened, link)) && alive();
  }

  std::string card() const { return fmt::format("{} {} {} {} {}", node, pid, descriptor, address, token); }

  bool read_card(const std::string& text) {
    return static_cast<bool>(std::istringstream(text) >> node >> pid >> descriptor >> address >> token);
  }
};

Neighbours::Neighbours(int rank, int node, const ShareText& share, std::chrono::seconds timeout)
    : timeout_(timeout), own_(std::make_unique<Peer>()) {
  std::random_device random;
  own_->rank = rank;
  own_->node = node;
  own_->pid = getpid();
  own_->token = std::uniform_int_distribution<std::uint64_t>()(random);
  own_->descriptor = memfd_create(page_name(own_->token).c_str(), MFD_CLOEXEC);
  const File file(own_->descriptor, "shared memory");
  const bool willing = environment("SHARDFIT_SHARED_MEMORY") != "0" && own_->descriptor >= 0 &&
                       ftruncate(own_->descriptor, sizeof(Page)) == 0 && own_->map(file);
  if (willing) {
    new (own_->page) Page{.token = own_->token};
    own_->address = reinterpret_cast<std::uintptr_t>(own_->page);
    // Where Yama keeps processes from reading their siblings, this admits the launcher's descendants and no others.
    if (getppid() > 1) prctl(PR_SET_PTRACER, getppid());
  }

  const std::vector<std::string> cards = share(willing ? own_->card() : "none");
  peers_.resize(cards.size());
  std::string reached = ",";
  for (int other = 0; willing && other < std::ssize(cards); ++other) {
    auto peer = std::make_unique<Peer>();
    peer->rank = other;
    if (other == rank || !peer->read_card(cards[other]) || peer->node != node || !peer->attach()) continue;
    peers_[other] = std::move(peer);
    reached += fmt::format("{},", other);
  }

  const std::vector<std::string> reached_by = share(reached);
  for (std::size_t other = 0; other < peers_.size(); ++other) {
    if (reached_by[other].find(fmt::format(",{},", rank)) == std::string::npos) peers_[other].reset();
    if (peers_[other]) ++count_;
  }
}

Neighbours::~Neighbours() {
  if (own_->page != nullptr) own_->page->left = true;
}

std::optional<File> Neighbours::open_file(int rank, int descriptor) const {
  const Path link = link_to(peers_[rank]->pid, descriptor);
  File file(open(link.c_str(), O_RDWR | O_CLOEXEC), link);
  // If the rank has ended, its process id may be another's by now.
  if (file.descriptor() < 0 || !peers_[rank]->alive()) return std::nullopt;
  return file;
}

// Sleeps: with a core for each rank, a thread that spins takes its time from the matrix products.
void Neighbours::await(const Futex& word, std::uint32_t value) const {
  std::chrono::seconds waited{0};  // Counted, so that time in which the whole job was suspended is left out.
  for (std::uint32_t seen = word; seen != value; seen = word) {
    if (sleep_while(word, seen)) continue;
    // One that has finished the job's last round may leave while others still read.
    const auto gone =
        std::ranges::find_if(peers_, [](const auto& peer) { return peer && !peer->page->left && !peer->alive(); });
    if (word == value) return;
    if (gone != peers_.end()) {
      throw LostTouch(fmt::format("rank {} lost touch with rank {}, which has ended.", own_->rank, (*gone)->rank));
    }
    if (++waited >= timeout_) {
      throw LostTouch(fmt::format("rank {} waited {} seconds for the others, which is all that ddp_timeout allows.",
                                  own_->rank, waited.count()));
    }
  }
}

void Neighbours::offer(const void* buffer, Bytes size) {
  if (count_ == 0) return;
  Page& page = *own_->page;
  page.buffer = reinterpret_cast<std::uintptr_t>(buffer);
  page.size = size;
  page.round = ++round_;
  wake(page.round);
}

void Neighbours::read(int rank, Bytes offset, void* into, Bytes size) const {
  const Peer& peer = *peers_[rank];
  await(peer.page->round, round_);  // It cannot be further on: it waits for this rank to finish.
  SHARDFIT_ASSERT(peer.page->size == own_->page->size && offset + size <= peer.page->size);
  if (!copy_from(peer.pid, peer.page->buffer + offset.count, into, size.count)) {
    throw LostTouch(fmt::format("rank {} lost touch with rank {}: {}.", own_->rank, rank, system_error_text()));
  }
}

void Neighbours::finish() const {
  if (count_ == 0) return;
  for (const auto& peer : peers_) {
    if (!peer) continue;
    await(peer->page->round, round_);  // Even if nothing was read, so that rounds are never counted out of turn.
    ++peer->page->finished;
    wake(peer->page->finished);
  }
  await(own_->page->finished, round_ * count_);
}

}  // namespace shardfit
