// The modules that a LoRA job names, found as PEFT finds them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "config/job.h"
#include "hub/model_spec.h"

namespace shardfit {

// The matrices that take an adapter. Throws UserError for a target that is no linear layer of a decoder layer.
std::set<std::string> find_targets(const ModelSpec& spec, const TuningSettings& settings);

// With ms-swift's all-embedding and all-norm spelled out. Throws UserError for a module that the model lacks.
std::vector<std::string> checked_whole_modules(const ModelSpec& spec, const std::vector<std::string>& modules);

// The tensors inside any module whose name ends in one of `modules`; no dot need precede that. A tied head is among
// them as head_tensor().
std::set<std::string> tensors_within(const ModelSpec& spec, const std::vector<std::string>& modules);

}  // namespace shardfit
