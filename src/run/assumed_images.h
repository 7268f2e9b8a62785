// The images that `plan` counts on where it cannot measure the job's own.
#pragma once

#include <string>
#include <vector>

#include "run/preparation.h"

namespace shardfit {

// Whether a job whose data is elsewhere is taken to have images: it sets one of their keys, or its model is made for
// them.
bool is_likely_to_have_images(const Job& job, const ModelSpec& spec);

// Fills the rows with images as large as the job allows, and says so. Throws UserError.
Workload with_assumed_images(Workload workload, const DataSettings& data, const PreparedJob& prepared,
                             std::vector<std::string>& warnings);

}  // namespace shardfit
