// The README.md of a result: what it was made from, how, and with what outcome.
#pragma once

#include <string>

#include "checkpoint/manifest.h"
#include "launch/engine.h"
#include "report/records.h"

namespace shardfit {

// Markdown with the Hub's front matter. It is made to be published, so it has no key that the job does not act on, and
// of a local path only the last part. The settings are those of `provenance`, since a resumed job's may have trained
// only some of the steps, or none.
std::string model_card(const PreparedJob& prepared, const Plan& plan, const RunOutcome& outcome,
                       const Provenance& provenance);

// Whether `file` is a card that shardfit wrote, and that nobody has edited since.
bool is_untouched_model_card(const Path& file);

// Writes README.md into `folder`. Any other README.md there stays, and the card goes to MODEL_CARD.md, with a note.
// Only warns if it cannot be written.
void write_model_card(const Path& folder, const std::string& card);

}  // namespace shardfit
