// The README.md of a result: what it was made from, how, and with what outcome.
#pragma once

#include <string>

#include "config/job.h"
#include "plan/plan.h"
#include "report/records.h"

namespace shardfit {

// Markdown with the Hub's front matter. It is made to be published, so it has no key that the job does not act on, and
// of a local path only the last part.
std::string model_card(const Job& job, const Plan& plan, const RunOutcome& outcome);

// Whether `file` is a card that shardfit wrote, and that nobody has edited since.
bool is_untouched_model_card(const Path& file);

// Writes README.md into `folder`. Any other README.md there stays, and the card goes to MODEL_CARD.md, with a note.
void write_model_card(const Path& folder, const std::string& card);

}  // namespace shardfit
