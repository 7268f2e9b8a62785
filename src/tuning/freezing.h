// Which tensors stay frozen when others are trained in place.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "arch/model_spec.h"
#include "config/job.h"

namespace shardfit {

// LLaMA-Factory's freeze tuning. Throws UserError for a module that the model lacks.
std::set<std::string> frozen_by_layers(const ModelSpec& spec, const TuningSettings& settings);

// ms-swift's ratio and prefixes. The ratio also counts `unused_elements`: a head that an embedding job leaves out.
// Throws UserError for a prefix that no tensor has.
std::set<std::string> frozen_by_prefixes(const ModelSpec& spec, const TuningSettings& settings,
                                         int64_t unused_elements);

// Throws UserError if tensors that are computed as one, such as q, k and v, are not all frozen or all trained.
void check_frozen_together(const ModelSpec& spec, const std::set<std::string>& frozen);

}  // namespace shardfit
