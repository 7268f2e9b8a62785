#include "cuda/waits.h"

#include <atomic>

#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

thread_local ThreadRole thread_role = ThreadRole::kSubmits;

}  // namespace

bool reports_waits() {
  static const bool reports = environment("SHARDFIT_REPORT_WAITS") == "1";
  return reports;
}

void set_thread_role(ThreadRole role) { thread_role = role; }

int64_t number_next_mark() {
  static std::atomic<int64_t> marks = 0;
  return thread_role == ThreadRole::kQueuesWork ? ++marks : 0;
}

void report_wait_for(int64_t mark) {
  thread_local int64_t newest = 0;
  if (!reports_waits() || thread_role == ThreadRole::kWorksOnHost || mark <= newest) return;
  newest = mark;
  log_line("The host waits for the GPU.");
}

}  // namespace shardfit
