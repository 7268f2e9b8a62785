// LoRA on experts, as PEFT has it under transformers 5: one adapter on each of a layer's two stacks (arch/experts.h),
// with an A and a B for each expert. In Tuning::adapters it goes by the name of the whole stack.
//
// In memory A is [E, rank, in] and B is [E, out, rank]. In a file A is the same, and B is [out, rank, E].
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "arch/experts.h"
#include "arch/tuning.h"
#include "weights/weight_index.h"

namespace shardfit {

// Finds the stacks that a job's LoRA targets mean.
class ExpertTargets {
 public:
  explicit ExpertTargets(const ModelSpec& spec);

  // One target, which is asked about names such as "model.layers.0.mlp.experts.gate_up_proj", and with `old_names`
  // about those that one expert's matrices had under transformers 4. Returns whether it matches any.
  bool add(const std::function<bool(const std::string&)>& matches, bool old_names = true);

  // By what each stack's rank and alpha are multiplied: 2 where gate and up were named apart, as in PEFT.
  // Throws UserError if only one of those was.
  std::map<std::string, int64_t> found() const;

 private:
  struct Named {
    bool whole = false;
    bool gate = false;
    bool up = false;
    bool with_shared = false;  // By a target that means the shared expert's matrix first of all.
  };

  const ModelSpec& spec_;
  std::vector<Stack> stacks_;
  std::vector<Named> named_;
};

struct StackAdapterTensor {
  TensorSpec tensor;      // With its adapter_tensor() name, and the shape that it has in a file.
  std::string peft_name;  // For name_in_adapter(). PEFT names a stack's adapter after its place in a nest of wrappers.
  int64_t interleaved = 0;  // Of a B: the experts.

  StoredTensor in_memory(const StoredTensor& in_file) const;
};

// A and B. `inner`: it is on gate and up, and the layer has one on down too.
std::vector<StackAdapterTensor> stack_adapter_pair(const Stack& stack, int64_t rank, bool inner);

std::vector<StackAdapterTensor> stack_adapter_tensors(const ModelSpec& spec, const Tuning& tuning);

// For adapter_config.json: the adapted stacks and routers, which are no linear layers in transformers 5.
std::vector<std::string> target_parameters(const ModelSpec& spec, const Tuning& tuning);

// Throws UserError for a LoRA job that PEFT could not load the adapter of.
void check_expert_adapters(const ModelSpec& spec, const Tuning& tuning);

}  // namespace shardfit
