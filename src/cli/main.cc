#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "config/load.h"

namespace shardfit {
namespace {

// Which keys a command's help lists.
enum class Keys { kNone, kLlamaFactory, kSwift, kSwiftPretrain, kOfDialect, kExport };

struct Command {
  const char* name;
  std::function<int(Arguments)> run;
  const char* summary;
  const char* usage;
  Keys keys;
};

const std::vector<Command>& commands() {
  const auto trainer = [](Dialect dialect) {
    return [dialect](const Arguments& arguments) { return train_command(arguments, dialect); };
  };
  static const std::vector<Command> all = {
      {"train", trainer(Dialect::kLlamaFactory), "Fine-tune a model; takes LLaMA-Factory's files and flags",
       "shardfit train [JOB.yaml] [key=value | --key value ...]\n\n"
       "  shardfit train job.yaml --nproc 2 learning_rate=2e-5\n"
       "  torchrun --nproc-per-node 8 --no-python shardfit train job.yaml\n",
       Keys::kLlamaFactory},
      {"sft", trainer(Dialect::kSwift), "Fine-tune a model; takes ms-swift's flags",
       "shardfit sft [JOB.yaml] [--key value ...]\n\n"
       "  shardfit sft --model MODEL --dataset chats.jsonl --tuner_type lora\n"
       "  shardfit sft --model MODEL --dataset pairs.jsonl --task_type embedding --loss_type infonce\n",
       Keys::kSwift},
      {"pt", trainer(Dialect::kSwiftPretrain), "Go on pretraining a model on plain text; takes ms-swift's flags",
       "shardfit pt [JOB.yaml] [--key value ...]\n\n"
       "  shardfit pt --model MODEL --dataset texts.jsonl --tuner_type full\n",
       Keys::kSwiftPretrain},
      {"plan", plan_command, "Show what a job will need, here or on other hardware",
       "shardfit plan [sft|pt] [JOB.yaml] [key=value ...] [--gpus SPEC] [--nodes N] [--origins] [--json]\n\n"
       "  shardfit plan job.yaml --gpus 8xH200\n"
       "  shardfit plan job.yaml --gpus 15GiB,15GiB,15GiB,12GiB --host-memory 128GiB\n"
       "  shardfit plan sft --model MODEL --dataset chats.jsonl --origins\n",
       Keys::kOfDialect},
      {"estimate", estimate_command, "Print DeepSpeed's memory estimate for a model, then shardfit's own",
       "shardfit estimate MODEL [--num_gpus_per_node N] [--num_nodes N] [--stage 2|3]\n\n"
       "  shardfit estimate HuggingFaceTB/SmolLM2-135M-Instruct --num_gpus_per_node 4\n",
       Keys::kNone},
      {"preview", preview_command, "Show a job's rows as the model sees them",
       "shardfit preview [sft|pt] [JOB.yaml] [key=value ...] [--rows N] [--json]\n\n"
       "  shardfit preview job.yaml --rows 1\n",
       Keys::kOfDialect},
      {"export", export_command, "Merge an adapter into its model",
       "shardfit export [JOB.yaml] [key=value | --key value ...]\n\n"
       "  shardfit export --adapter_name_or_path output --export_dir merged\n"
       "  shardfit export --adapters output/checkpoint-100 --merge_lora true\n",
       Keys::kExport},
      {"embed", embed_command, "Write the vectors of a file of texts",
       "shardfit embed MODEL --input FILE --output FILE [--adapters DIR] [--key value ...]\n\n"
       "  shardfit embed output/checkpoint-100 --input texts.txt --output vectors.npy\n\n"
       "MODEL may be an adapter's folder. The output is a NumPy array if its name ends in .npy, otherwise JSON\n"
       "Lines. The other keys are those of `shardfit sft`, such as --max_length, --torch_dtype and --nproc.\n",
       Keys::kNone},
      {"chat", chat_command, "Talk to a model", "shardfit chat MODEL [--temperature T]\n", Keys::kNone},
      {"report", report_command, "Write a page of charts for one or more runs", "shardfit report RUN...\n", Keys::kNone},
      {"doctor", doctor_command, "Check this machine", "shardfit doctor\n", Keys::kNone},
  };
  return all;
}

std::string help(const Command& command, Arguments arguments) {
  std::string text = fmt::format("{}.\n\nUsage: {}", command.summary, command.usage);
  switch (command.keys) {
    case Keys::kLlamaFactory:
      return text + "\n" + describe_keys(Dialect::kLlamaFactory);
    case Keys::kSwift:
      return text + "\n" + describe_keys(Dialect::kSwift);
    case Keys::kSwiftPretrain:
      return text + "\n" + describe_keys(Dialect::kSwiftPretrain);
    case Keys::kOfDialect:
      return text + "\n" + describe_keys(take_dialect(arguments));
    case Keys::kExport:
      return text + "\n" + describe_export_keys();
    case Keys::kNone:
      break;
  }
  return text;
}

// deepspeed and torch.distributed.launch put this before the command. The environment says the same.
void drop_local_rank(Arguments& arguments) {
  if (arguments.empty()) return;
  const std::string& first = arguments.front();
  if (first.starts_with("--local_rank=") || first.starts_with("--local-rank=")) arguments.erase(arguments.begin());
}

std::string overview() {
  std::string text = "Fine-tunes Hugging Face language models with ZeRO sharding and offload.\n\nCommands:\n";
  for (const Command& command : commands()) text += fmt::format("  {:<10}{}\n", command.name, command.summary);
  return text +
         "\n`shardfit COMMAND --help` says more.\n"
         "Exit status: 0 done, 1 failed while running, 2 bad input, 3 does not fit.\n";
}

int run(Arguments arguments) {
  drop_local_rank(arguments);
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
  for (const Command& command : commands()) {
    names.emplace_back(command.name);
    if (name != command.name) continue;
    if (!wants_help) return command.run(std::move(arguments));
    print_result(help(command, std::move(arguments)));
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
