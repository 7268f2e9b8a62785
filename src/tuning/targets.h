// The modules that a LoRA job names, found as PEFT finds them.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "arch/model_spec.h"
#include "config/job.h"

namespace shardfit {

// The matrices and stacks that take an adapter, each with what its rank and alpha are multiplied by. Throws UserError
// for a target that is neither.
std::map<std::string, int64_t> find_targets(const ModelSpec& spec, const TuningSettings& settings);

// With ms-swift's all-embedding and all-norm spelled out. Throws UserError for a module that the model lacks.
std::vector<std::string> checked_whole_modules(const ModelSpec& spec, const std::vector<std::string>& modules);

// The modules whose names end in one of `endings`, dot or no dot: "norm" gives "norm" and "input_layernorm". Older
// releases of PEFT match so, and newer ones only after a dot; on the names given here they agree. Only modules that
// hold a tensor which `counts` are given.
std::vector<std::string> modules_ending(const ModelSpec& spec, const std::vector<std::string>& endings,
                                        const std::function<bool(const TensorSpec&)>& counts);

// The tensors inside any module that is called one of `modules`. A tied head is among them as head_tensor().
std::set<std::string> tensors_within(const ModelSpec& spec, const std::vector<std::string>& modules);

}  // namespace shardfit
