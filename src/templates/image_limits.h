// The record of how a model's images were sized in training, so that `chat` shows it others at the same size.
#pragma once

#include "base/json.h"
#include "config/job.h"

namespace shardfit {

constexpr const char* kImageLimitsKey = "shardfit_images";  // In tokenizer_config.json.

Json record_of_image_limits(const DataSettings& settings);

// Fills in the limits that `settings` leave open, if `folder` has a record. Throws UserError.
void adopt_image_limits(const Path& folder, DataSettings& settings);

}  // namespace shardfit
