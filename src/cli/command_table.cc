#include "cli/command_table.h"

#include <fmt/core.h>

#include <algorithm>

#include "cli/commands.h"
#include "config/chat.h"

namespace shardfit {
namespace {

auto trainer(Dialect dialect) {
  return [dialect](const Arguments& arguments) { return train_command(arguments, dialect); };
}

auto keys_of(Dialect dialect) {
  return [dialect](const Arguments& /*arguments*/) {
    return JobKeys{&config::keys_of(dialect), describe_keys(dialect)};
  };
}

JobKeys keys_of_named_dialect(Arguments arguments) { return keys_of(take_dialect(arguments))({}); }

}  // namespace

const std::vector<Command>& commands() {
  static const std::vector<Command> all = {
      {.name = "train",
       .run = trainer(Dialect::kLlamaFactory),
       .summary = "Fine-tune a model; takes LLaMA-Factory's files and flags",
       .usage = "shardfit train [JOB.yaml] [key=value | --key value ...]\n\n"
                "  shardfit train job.yaml --nproc 2 learning_rate=2e-5\n"
                "  torchrun --nproc-per-node 8 --no-python shardfit train job.yaml\n",
       .keys = keys_of(Dialect::kLlamaFactory)},
      {.name = "sft",
       .run = trainer(Dialect::kSwift),
       .summary = "Fine-tune a model; takes ms-swift's flags",
       .usage = "shardfit sft [JOB.yaml] [--key value ...]\n\n"
                "  shardfit sft --model MODEL --dataset chats.jsonl --tuner_type lora\n"
                "  shardfit sft --model MODEL --dataset pairs.jsonl --task_type embedding --loss_type infonce\n",
       .keys = keys_of(Dialect::kSwift)},
      {.name = "pt",
       .run = trainer(Dialect::kSwiftPretrain),
       .summary = "Go on pretraining a model on plain text; takes ms-swift's flags",
       .usage = "shardfit pt [JOB.yaml] [--key value ...]\n\n"
                "  shardfit pt --model MODEL --dataset texts.jsonl --tuner_type full\n",
       .keys = keys_of(Dialect::kSwiftPretrain)},
      {.name = "rlhf",
       .run = trainer(Dialect::kSwiftRlhf),
       .summary = "Train on preferences, or train a reward model; takes ms-swift's flags",
       .usage = "shardfit rlhf [JOB.yaml] [--key value ...]\n\n"
                "  shardfit rlhf --rlhf_type dpo --model MODEL --dataset pairs.jsonl\n",
       .keys = keys_of(Dialect::kSwiftRlhf)},
      {.name = "run",
       .run = run_command,
       .summary = "Run a Python script that uses DeepSpeed, on shardfit's engine",
       .usage = "shardfit run [OPTION...] SCRIPT [ARGUMENT...]\n\n"
                "  shardfit run --num_gpus 8 train.py --deepspeed zero3.json\n"
                "  shardfit run --hostfile hosts train.py\n"
                "  shardfit run --no_local_rank --module llamafactory.launcher job.yaml\n\n"
                "Takes the place of the deepspeed command. It runs the first python on the PATH, where `import\n"
                "deepspeed` then gives shardfit's stand-in.\n",
       .options = {{"nproc", "N", "Ranks on each node. Default: one for each GPU, or one."},
                   {"num_gpus", "N", "The same."},
                   {"device", "cpu|cuda", "Default: the GPUs that are found."},
                   {"device-memory", "SIZE", "A limit for each rank, or a list with one for each."},
                   {"host-memory", "SIZE", "A limit on what a node's ranks offload to RAM."},
                   {"offload-dir", "DIR", "Lets state go to this disk. Default: the configuration's nvme_path."},
                   {"offload", "host|disk", "Offload all that can be. Default: only the shortfall."},
                   {"silence-timeout", "SECONDS", "How long a rank may be silent or idle. Default: 600."},
                   {"hostfile", "FILE", "Lines of \"NAME slots=N\". The nodes are started over ssh."},
                   {"include", "SLOTS", "Only these, as in node1:0,1@node2 or localhost:2,3."},
                   {"exclude", "SLOTS", "All but these."},
                   {"num_nodes", "N", "The first so many hosts, or with --node_rank the number of nodes."},
                   {"node_rank", "N", "Start only this node's ranks."},
                   {"no_ssh", "", "Implied by --node_rank."},
                   {"master_addr", "HOST", "Where the nodes meet. Default: the first host."},
                   {"master_port", "PORT", "Default: 29500, or on one node a free port."},
                   {"launcher", "pdsh|ssh", "Both use ssh."},
                   {"ssh_port", "PORT", "The hosts' port for ssh."},
                   {"module", "", "SCRIPT is a module, as for python -m."},
                   {"no_python", "", "SCRIPT is a program."},
                   {"no_local_rank", "", "Do not pass --local_rank=N to the script."}}},
      {.name = "plan",
       .run = plan_command,
       .summary = "Show what a job will need, here or on other hardware",
       .usage =
           "shardfit plan [sft|pt|rlhf] [JOB.yaml] [key=value ...] [--gpus SPEC] [--nodes N] [--origins] [--json]\n"
           "       shardfit plan [sft] MODEL [key=value ...] [--gpus SPEC]     compares full tuning, LoRA and QLoRA\n\n"
           "  shardfit plan Qwen/Qwen3-8B --gpus 1xRTX4090 --host-memory 64GiB\n"
           "  shardfit plan job.yaml --gpus 8xH200\n"
           "  shardfit plan job.yaml --gpus 15GiB,15GiB,15GiB,12GiB --host-memory 128GiB\n"
           "  shardfit plan sft --model MODEL --dataset chats.jsonl --origins\n",
       .options = {{"origins", "", "Also say where each setting came from."},
                   {"json", "", "Print the plan as one JSON object."}},
       .keys = keys_of_named_dialect},
      {.name = "estimate",
       .run = estimate_command,
       .summary = "Print DeepSpeed's memory estimate for a model, then shardfit's own",
       .usage = "shardfit estimate MODEL [--num_gpus_per_node N] [--num_nodes N] [--stage 2|3] [--json]\n\n"
                "  shardfit estimate HuggingFaceTB/SmolLM2-135M-Instruct --num_gpus_per_node 4\n"
                "  shardfit estimate --total_params 7e9 --largest_layer_params 131e6\n",
       .options = {{"num_gpus_per_node", "N", "Default: 1."},
                   {"num_nodes", "N", "Default: 1."},
                   {"stage", "2|3", "The ZeRO stage. Default: 3."},
                   {"total_params", "N", "In place of a model. Gives DeepSpeed's table only."},
                   {"largest_layer_params", "N", "With --total_params, at stage 3."},
                   {"additional_buffer_factor", "F", "DeepSpeed's margin on host memory. Default: 1.5."},
                   {"json", "", "Print the figures as one JSON object."}}},
      {.name = "preview",
       .run = preview_command,
       .summary = "Show a job's first rows as the model sees them, and count all",
       .usage = "shardfit preview [sft|pt|rlhf] [JOB.yaml] [key=value ...] [--rows N] [--json]\n\n"
                "  shardfit preview job.yaml --rows 1\n",
       .options = {{"rows", "N", "How many to show."}, {"json", "", "Print input_ids and labels, a row on each line."}},
       .keys = keys_of_named_dialect},
      {.name = "chat",
       .run = chat_command,
       .summary = "Talk to a model, or to an adapter on its base",
       .usage = "shardfit chat [MODEL | ADAPTER | JOB.yaml] [key=value | --key value ...] [--json]\n\n"
                "  shardfit chat HuggingFaceTB/SmolLM2-135M-Instruct\n"
                "  shardfit chat output --temperature 0\n"
                "  shardfit chat --model MODEL --adapters output/checkpoint-100\n"
                "  echo \"Who are you?\" | shardfit chat output --json\n",
       .options = {{"json", "", "Print each answer as a line of JSON."}},
       .keys =
           [](const Arguments& /*arguments*/) {
             return JobKeys{&config::chat_keys(), describe_chat_keys()};
           }},
      {.name = "report",
       .run = report_command,
       .summary = "Write a page of charts for one or more runs",
       .usage = "shardfit report RUN... [--output FILE]\n\n"
                "  shardfit report output\n"
                "  shardfit report output other/checkpoint-500/trainer_state.json --output comparison.html\n\n"
                "A RUN is a run's folder, finished or not, or a trainer_state.json or log file, also one of\n"
                "LLaMA-Factory or ms-swift.\n",
       .options = {{"output", "FILE", "Default: report.html in the first run's folder. Its path is printed."}}},
      {.name = "export",
       .run = export_command,
       .summary = "Merge an adapter into its model",
       .usage = "shardfit export [FOLDER | JOB.yaml] [key=value | --key value ...]\n\n"
                "  shardfit export output --export_dir merged\n"
                "  shardfit export --adapters output/checkpoint-100 --merge_lora true\n",
       .keys =
           [](const Arguments& /*arguments*/) {
             return JobKeys{&config::export_keys(), describe_export_keys()};
           }},
      {.name = "embed",
       .run = embed_command,
       .summary = "Write the vectors of a file of texts",
       .usage = "shardfit embed MODEL --input FILE --output FILE [--adapters DIR] [--key value ...]\n\n"
                "  shardfit embed output --input texts.txt --output vectors.npy\n\n"
                "MODEL may be an adapter's folder. Other keys are those of `shardfit sft`, such as --max_length,\n"
                "--torch_dtype and --nproc.\n",
       .options = {{"input", "FILE", "The texts."},
                   {"output", "FILE", "A NumPy array if the name ends in .npy, otherwise JSON Lines."},
                   {"adapters", "DIR", "An adapter to apply to MODEL."}}},
      {.name = "doctor",
       .run = doctor_command,
       .summary = "Check this machine, and measure its rates for the plan's step time",
       .usage = "shardfit doctor [--nproc N] [--device cpu|cuda] [--offload-dir DIR] [--no-store] [--json]\n\n"
                "  shardfit doctor --offload-dir /mnt/nvme\n"
                "  torchrun --nnodes 2 --nproc-per-node 8 --no-python shardfit doctor\n\n"
                "Checks every op in each precision, copies, collectives and the offload disk. The status is 1 if a\n"
                "check fails.\n",
       .options = {{"nproc", "N", "Ranks on this machine."},
                   {"device", "cpu|cuda", "Default: the GPUs that are found."},
                   {"offload-dir", "DIR", "Also check the disk that holds this folder."},
                   {"no-store", "", "Do not keep the rates for later plans."},
                   {"json", "", "Print the results as one JSON object."}}},
      {.name = "completion",
       .run = completion_command,
       .summary = "Print the script that makes a shell complete commands and keys",
       .usage = "shardfit completion bash|zsh|fish\n\n"
                "  eval \"$(shardfit completion bash)\"     # in ~/.bashrc\n"
                "  eval \"$(shardfit completion zsh)\"      # in ~/.zshrc, after compinit\n"
                "  shardfit completion fish | source      # in ~/.config/fish/config.fish\n",
       .first_words = {"bash", "zsh", "fish"}},
  };
  return all;
}

const Command* find_command(std::string_view name) {
  const auto found = std::ranges::find(commands(), name, &Command::name);
  return found == commands().end() ? nullptr : &*found;
}

std::string overview() {
  std::string text =
      "Fine-tunes Hugging Face language models with ZeRO sharding and offload.\n\n"
      "Usage: shardfit COMMAND ...\n\n"
      "  shardfit plan job.yaml --gpus 8xH200\n"
      "  shardfit train job.yaml\n"
      "  shardfit chat output\n\n"
      "Commands:\n";
  for (const Command& command : commands()) text += fmt::format("  {:<12}{}\n", command.name, command.summary);
  return text +
         "\n`shardfit COMMAND --help` says more, and `shardfit --version` gives the version. NO_COLOR turns colors "
         "off.\n"
         "Exit status: 0 done, 1 failed while running, 2 bad input, 3 does not fit.\n";
}

std::string help(const Command& command, const Arguments& arguments) {
  std::string text = fmt::format("{}.\n\nUsage: {}", command.summary, command.usage);
  if (!command.options.empty()) text += "\nOptions:\n";
  for (const Option& option : command.options) {
    text += fmt::format("  {:<31}{}\n", fmt::format("--{} {}", option.name, option.value), option.meaning);
  }
  return command.keys ? text + "\n" + command.keys(arguments).help : text;
}

}  // namespace shardfit
