#include "cli/peer_hint.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "config/methods.h"
#include "launch/programs.h"

namespace shardfit {
namespace {

// Removes the option in either of a job's spellings, --name VALUE and name=VALUE.
std::optional<std::string> take_job_key(Arguments& arguments, const std::string& name) {
  for (std::string& word : arguments) {
    if (word.starts_with(name + '=')) word.insert(0, "--");
  }
  return take_text(arguments, name);
}

// These are refused in many folders, and often as one of a job's several problems, so only the wording tells them.
bool refuses_what_a_peer_may_have(const std::string& line) {
  constexpr std::string_view kRefusals[] = {"is not supported", "Choose a model of one of these types",
                                            "can be planned, but not trained"};
  constexpr std::string_view kNotOnTheEngineEither[] = {"zero_optimization.", "pipeline", "autotp", "_parallel",
                                                        "model_type is missing"};
  const auto says = [&line](std::string_view words) { return line.find(words) != std::string::npos; };
  return std::ranges::any_of(kRefusals, says) && std::ranges::none_of(kNotOnTheEngineEither, says);
}

}  // namespace

std::string peer_hint(std::string_view error, Arguments arguments, Dialect dialect) {
  if (std::ranges::none_of(split_list(error, '\n'), refuses_what_a_peer_may_have)) return "";

  Arguments line{"shardfit", "run"};
  for (const char* name : {"nproc", "device", "device_memory", "host_memory", "offload_dir", "silence_timeout"}) {
    if (const auto value = take_job_key(arguments, name)) line.insert(line.end(), {fmt::format("--{}", name), *value});
  }
  const PeerCommand peer = peer_command(arguments, dialect);
  line.insert(line.end(), {"--no_local_rank", "--module", peer.module});
  line.insert(line.end(), peer.arguments.begin(), peer.arguments.end());
  std::ranges::transform(line, line.begin(), shell_word);
  return fmt::format("\nIf {} has this, it can train the job on shardfit's engine, given a `deepspeed` setting:\n  {}",
                     peer.trainer, join(line, " "));
}

}  // namespace shardfit
