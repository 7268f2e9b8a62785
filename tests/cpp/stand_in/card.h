// The cards that a process is shown, and the memory of the one that it uses.
//
// Device memory is address space that cannot be read or written, so a host that touches it crashes, as it would.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace stand_in {

// The one object of its type. It is never destroyed, since libraries free their memory during exit.
template <class State>
State& lasting() {
  static auto* const state = new State();
  return *state;
}

// From the variables STAND_IN_FOLDER, STAND_IN_CARDS and so on. The defaults are those of one H100.
struct Settings {
  Settings();

  std::filesystem::path folder;  // For the ledgers, and the files through which ranks compare their collectives.
  int cards;
  std::string name;
  int capability;  // 90 for sm90.
  int64_t card_bytes;
  int64_t context_bytes;       // What a context takes of them.
  int64_t communicator_bytes;  // What each of NCCL's takes.
  int64_t neighbour_bytes;     // What another program takes of them, after NVML has first been asked.
  int64_t registration_bytes;  // A registration of this size or more is refused.
};

inline const Settings& settings() { return lasting<Settings>(); }

std::string bus_id_of(int card);

// By the numbers that the runtime and the driver share. 0 for one that nothing here depends on.
int attribute(int which);

// ---- Contexts

// Gives the calling thread that card's context. A process that uses a second card fails: it would take memory there.
void use_card(int card);
inline thread_local int thread_card = 0;
inline thread_local bool thread_has_context = false;
int card_in_use();  // -1 before the first context.

// ---- Memory

bool take_bytes(int64_t size);  // False, and nothing is taken, if the card has less free. A negative size gives back.
int64_t free_bytes();
int64_t peak_bytes();

void* allocate(std::size_t size);  // Null if the card has less free.
void release(void* address);

bool pin(const void* address, std::size_t size);  // False if it is too large, or overlaps another registration.
bool unpin(const void* address);

enum class Place { kDevice, kPinned, kPageable };

// Where these bytes lie. Fails, in the name of `user`, if they are partly in an allocation or a registration.
Place place_of(const void* address, std::size_t size, std::string_view user);

void require_on_device(const void* address, std::size_t size, std::string_view user);

}  // namespace stand_in
