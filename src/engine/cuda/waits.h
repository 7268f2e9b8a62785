// SHARDFIT_REPORT_WAITS=1 prints a line whenever a thread that queues work stops to wait for the card.
//
// ATen reports its own waits. Those for our events are reported here, but not a wait for work that is older than what
// the thread has waited for before, and so is done. The count therefore does not depend on timing.
#pragma once

#include <cstdint>

namespace shardfit {

void report_waits_if_asked();  // Before any other thread runs.

// What the calling thread does for the card. One that computes on the host must wait for its operands, and holds up
// no queue by that. A thread that is not told either is the one that submits tasks.
enum class ThreadRole { kSubmits, kQueuesWork, kWorksOnHost };
void set_thread_role(ThreadRole role);

// Numbers the points in all queues of work, in the order in which they are marked. 0 for a thread that queues none.
int64_t number_next_mark();

void report_wait_for(int64_t mark);

}  // namespace shardfit
