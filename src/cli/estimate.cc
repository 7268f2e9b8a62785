// `estimate`: DeepSpeed's table, and beside it what shardfit needs.
#include "arch/estimate.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "report/own_estimate.h"
#include "run/inputs.h"

namespace shardfit {
namespace {

constexpr int64_t kMostGpus = 100'000;
constexpr double kMostParameters = 1e15;
constexpr double kLargestMargin = 1000;

// Counts of parameters are commonly written as 7e9.
std::optional<double> take_amount(Arguments& arguments, std::string_view name, double most) {
  const std::optional<std::string> text = take_text(arguments, name);
  if (!text) return std::nullopt;
  double amount = -1;
  const char* const end = text->data() + text->size();
  if (std::from_chars(text->data(), end, amount).ptr != end || !(amount >= 0 && amount <= most)) {
    throw UserError(fmt::format("--{} is {}. Give a number from 0 to {:g}.", name, in_quotes(*text), most));
  }
  return amount;
}

[[noreturn]] void refuse(std::string_view problem) {
  throw UserError(fmt::format("{}. Run `shardfit estimate --help`.", problem));
}

Json as_json(const EstimateInputs& inputs, const std::vector<OwnNeed>& own, const std::string& text) {
  Json json = {{"stage", inputs.stage},
               {"parameters", static_cast<int64_t>(inputs.parameters)},
               {"largest_layer_parameters", static_cast<int64_t>(inputs.largest)},
               {"deepspeed", Json::array()},
               {"shardfit", Json::array()},
               {"text", text}};
  for (const DeepSpeedNeed& need : deepspeed_needs(inputs)) {
    json["deepspeed"].push_back({{"offload_param", need.offload_param},
                                 {"offload_optimizer", need.offload_optimizer},
                                 {"zero_init", need.zero_init},
                                 {"host_bytes", need.host.count},
                                 {"device_bytes", need.gpu.count}});
  }
  for (const OwnNeed& need : own) {
    json["shardfit"].push_back(
        {{"offloaded", need.offloaded}, {"host_bytes", need.host.count}, {"device_bytes", need.gpu.count}});
  }
  return json;
}

}  // namespace

int estimate_command(Arguments arguments) {
  const bool wants_json = take_flag(arguments, "json");
  const auto gpus = static_cast<int>(take_number(arguments, "num_gpus_per_node", 1, kMostGpus, 1));
  const auto nodes = static_cast<int>(take_number(arguments, "num_nodes", 1, kMostGpus, 1));
  const auto stage = static_cast<int>(take_number(arguments, "stage", 2, 3, 3));
  const auto margin = take_amount(arguments, "additional_buffer_factor", kLargestMargin);
  const auto total = take_amount(arguments, "total_params", kMostParameters);
  const auto largest = take_amount(arguments, "largest_layer_params", kMostParameters);
  const auto option = std::ranges::find_if(arguments, [](const std::string& word) { return word.starts_with("--"); });
  if (option != arguments.end()) refuse("estimate has no option " + in_quotes(*option));
  if (arguments.size() != (total ? 0 : 1) || (largest && !total)) {
    refuse("estimate takes one model, as a folder or a Hugging Face id, or else --total_params");
  }
  if (total && !largest && stage == 3) refuse("at stage 3, --total_params needs --largest_layer_params");

  EstimateInputs inputs{stage, gpus, nodes};
  std::vector<OwnNeed> own;
  if (total) {
    inputs.parameters = *total;
    inputs.largest = largest.value_or(0);
  } else {
    const ModelSpec spec = read_model_spec(locate({arguments[0]}, ModelFiles::kConfig) / "config.json");
    inputs = estimate_inputs(spec, stage, gpus, nodes);
    own = own_needs(spec, stage, gpus, nodes);
  }
  inputs.host_margin = margin.value_or(inputs.host_margin);
  std::string text = deepspeed_estimate(inputs);
  if (!total) text += "\n" + explain_estimate(inputs) + "\n" + own_estimate(own, stage);
  print_result(wants_json ? as_json(inputs, own, text).dump(2) + "\n" : text);
  return kExitDone;
}

}  // namespace shardfit
