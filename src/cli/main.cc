#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "config/load.h"

namespace shardfit {
namespace {

struct Command {
  const char* name;
  int (*run)(Arguments);
  const char* summary;
  const char* usage;
  bool takes_job;
};

constexpr std::array kCommands = {
    Command{"train", train_command, "Fine-tune a model; takes LLaMA-Factory's files and flags",
            "shardfit train [JOB.yaml] [key=value | --key value ...]\n\n"
            "  shardfit train job.yaml --nproc 2 learning_rate=2e-5\n"
            "  torchrun --nproc-per-node 8 --no-python shardfit train job.yaml\n",
            true},
    Command{"plan", plan_command, "Show what a job will need, here or on other hardware",
            "shardfit plan [JOB.yaml] [key=value ...] [--gpus SPEC] [--nodes N] [--json]\n\n"
            "  shardfit plan job.yaml --gpus 8xH200\n"
            "  shardfit plan job.yaml --gpus 15GiB,15GiB,15GiB,12GiB --host-memory 128GiB\n",
            true},
    Command{"estimate", estimate_command, "Print DeepSpeed's memory estimate for a model, then shardfit's own",
            "shardfit estimate MODEL [--num_gpus_per_node N] [--num_nodes N] [--stage 2|3]\n\n"
            "  shardfit estimate HuggingFaceTB/SmolLM2-135M-Instruct --num_gpus_per_node 4\n",
            false},
    Command{"preview", preview_command, "Show a job's rows as the model sees them",
            "shardfit preview [JOB.yaml] [key=value ...] [--rows N] [--json]\n\n"
            "  shardfit preview job.yaml --rows 1\n",
            true},
};

std::string overview() {
  std::string text = "Fine-tunes Hugging Face language models with ZeRO sharding and offload.\n\nCommands:\n";
  for (const Command& command : kCommands) text += fmt::format("  {:<10}{}\n", command.name, command.summary);
  return text +
         "\n`shardfit COMMAND --help` says more.\n"
         "Exit status: 0 done, 1 failed while running, 2 bad input, 3 does not fit.\n";
}

int run(Arguments arguments) {
  const bool wants_help = std::erase(arguments, "--help") + std::erase(arguments, "-h") > 0;
  if (arguments.empty()) {
    if (!wants_help) throw UserError("give a command.\n\n" + overview());
    print_result(overview());
    return kExitDone;
  }
  const std::string name = arguments.front();
  if (name == "--version") {
    print_result("shardfit " SHARDFIT_VERSION "\n");
    return kExitDone;
  }
  arguments.erase(arguments.begin());

  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    names.emplace_back(command.name);
    if (name != command.name) continue;
    if (!wants_help) return command.run(std::move(arguments));
    print_result(fmt::format("{}.\n\nUsage: {}{}", command.summary, command.usage,
                             command.takes_job ? "\n" + describe_keys() : ""));
    return kExitDone;
  }
  throw UserError(fmt::format("there is no command {}.{} The commands: {}.", in_quotes(name), did_you_mean(name, names),
                              join(names)));
}

}  // namespace
}  // namespace shardfit

int main(int argc, char** argv) {
  try {
    return shardfit::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    shardfit::log_error(error.what());
    return shardfit::exit_status(error);
  }
}
