#include "cuda/waits.h"

#include <c10/cuda/CUDAFunctions.h>
#include <dlfcn.h>

#include <atomic>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

bool reporting = false;
thread_local ThreadRole thread_role = ThreadRole::kSubmits;

}  // namespace

void report_waits_if_asked() {
  reporting = environment("SHARDFIT_REPORT_WAITS") == "1";
  if (!reporting) return;
  // c10::cuda::warning_state() is inline, and a call would give this module a copy of its static that ATen never reads.
  void* state = dlsym(RTLD_DEFAULT, "_ZZN3c104cuda13warning_stateEvE14warning_state_");
  SHARDFIT_ASSERT(state != nullptr);
  static_cast<c10::cuda::WarningState*>(state)->set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
}

void set_thread_role(ThreadRole role) { thread_role = role; }

int64_t number_next_mark() {
  static std::atomic<int64_t> marks = 0;
  return thread_role == ThreadRole::kQueuesWork ? ++marks : 0;
}

void report_wait_for(int64_t mark) {
  thread_local int64_t newest = 0;
  if (!reporting || thread_role == ThreadRole::kWorksOnHost || mark <= newest) return;
  newest = mark;
  log_line("The host waits for the GPU.");
}

}  // namespace shardfit
