// Command lines in a dialect's words: what `plan MODEL` adds to one that names a model and no job, and a peer's own.
#pragma once

#include <string>
#include <vector>

#include "config/load.h"

namespace shardfit {

// So that the model may follow it. A card's name in several words becomes one word.
void put_gpus_last(std::vector<std::string>& arguments);

// Whether a command line without a job file has keys that only ms-swift has, and none that only LLaMA-Factory has.
bool has_only_swift_keys(const std::vector<std::string>& arguments);

// If the first of `arguments` is a model and no job file, makes it the value of the model's key and returns true.
bool name_leading_model(std::vector<std::string>& arguments, Dialect dialect);

struct MethodFlags {
  std::string name;  // "LoRA"
  std::vector<std::string> flags;
};

// Full tuning, LoRA and QLoRA. None if `job` says which it wants.
std::vector<MethodFlags> methods_to_compare(const Job& job, Dialect dialect);

// The flags that make `job` compute in `type`, a 16-bit one. None if it says what it wants.
std::vector<std::string> precision_flags(const Job& job, DType type);

struct PeerCommand {
  std::string trainer;  // "ms-swift"
  std::string module;   // That Python runs for it.
  std::vector<std::string> arguments;
};

// The same job, for the trainer whose dialect it is in.
PeerCommand peer_command(const std::vector<std::string>& arguments, Dialect dialect);

}  // namespace shardfit
