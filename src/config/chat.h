// From the command line of `chat` to its settings.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job.h"
#include "config/keys.h"

namespace shardfit {

struct ChatJob {
  // Only the model, the adapters, the template, the resources, the generation and the remarks. With an empty name the
  // model is the one that the adapter names.
  Job job;
  std::optional<DType> dtype;
  std::optional<int64_t> context;  // Tokens.
  std::optional<int64_t> seed;
  std::optional<bool> enable_thinking;
  std::string tools;  // JSON, as typed or as in its file. Empty: none.
};

// `arguments` is [MODEL | ADAPTER | JOB.yaml] [key=value | --key value ...], with the keys of `llamafactory-cli chat`
// and those of `swift infer`. Throws one UserError that lists every problem found.
ChatJob load_chat_job(std::vector<std::string> arguments);

std::string describe_chat_keys();

namespace config {
const KeyTable& chat_keys();
}

}  // namespace shardfit
