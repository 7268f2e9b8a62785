// `run`: the `deepspeed` command. Its options end at the first word that is none, and the rest is the script's.
#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/command_table.h"
#include "cli/commands.h"
#include "run/run_script.h"

namespace shardfit {
namespace {

// A script may well do for minutes what no rank of a job does, such as wait for an upload.
constexpr int64_t kScriptSilenceSeconds = 600;

// DeepSpeed's options that the help leaves out, space-separated.
constexpr std::string_view kFlagsWithoutEffect = "no_ssh_check force_multi save_pid bind_cores_to_rank quiet";
constexpr std::string_view kOptionsWithoutEffect = "bind_core_list log_level";
constexpr std::string_view kOptionsNotOffered =
    "autotuning elastic_training enable_each_rank_log launcher_args "
    "venv_script min_elastic_nodes max_elastic_nodes";

std::string with_underscores(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string long_option(const std::string& word) {
  constexpr std::pair<std::string_view, std::string_view> kOthers[] = {
      {"-H", "hostfile"}, {"-i", "include"}, {"-e", "exclude"}, {"--num_accelerators", "num_gpus"}, {"-q", "quiet"}};
  for (const auto& [other, name] : kOthers) {
    if (word == other) return std::string(name);
  }
  return word.starts_with("--") ? with_underscores(word.substr(2)) : word;
}

bool option_takes_value(const std::string& name) {
  std::vector<std::string> known;
  for (const Option& option : find_command("run")->options) {
    known.push_back(with_underscores(std::string(option.name)));
    if (known.back() == name) return !option.value.empty();
  }
  if (config::is_one_of(name, kOptionsNotOffered))
    throw UserError(fmt::format("--{} is not offered. Leave it out.", name));
  if (config::is_one_of(name, kFlagsWithoutEffect)) return false;
  if (config::is_one_of(name, kOptionsWithoutEffect)) return true;
  throw UserError(fmt::format("run has no option {}.{} The script's own options go after its name.", in_quotes(name),
                              did_you_mean(name, known)));
}

// Returns them as "--name=value" or "--name". Of one that is repeated the last counts.
Arguments take_launcher_options(Arguments& arguments) {
  Arguments options;
  auto word = arguments.begin();
  for (; word != arguments.end() && word->starts_with('-'); ++word) {
    const std::size_t equals = word->find('=');
    const std::string name = long_option(word->substr(0, equals));
    std::string option = "--" + name;
    std::erase_if(options, [&option](const std::string& other) { return other.substr(0, other.find('=')) == option; });
    if (option_takes_value(name)) {
      if (equals == std::string::npos && ++word == arguments.end()) throw UserError(option + " needs a value.");
      option += '=';
      option += equals == std::string::npos ? *word : word->substr(equals + 1);
    }
    options.push_back(std::move(option));
  }
  arguments.erase(arguments.begin(), word);
  return options;
}

// DeepSpeed's own default for these is -1.
std::optional<int> take_count(Arguments& options, std::string_view name, int least, int most) {
  std::erase(options, fmt::format("--{}=-1", name));
  const int64_t count = take_number(options, name, least, most, /*absent=*/-1);
  return count < 0 ? std::nullopt : std::optional(static_cast<int>(count));
}

std::optional<std::string> take_choice(Arguments& options, std::string_view name, std::string_view choices) {
  std::optional<std::string> word = take_text(options, name);
  if (!word || config::is_one_of(*word, choices)) return word;
  throw UserError(fmt::format("--{} is {}. Give {}.", name, in_quotes(*word), config::alternatives(choices)));
}

// The ranks read these from their environment, where a user of another launcher sets them.
void read_memory_options(Arguments& options, ScriptLaunch& launch) {
  for (const auto& [name, variable] :
       {std::pair{"device_memory", "SHARDFIT_DEVICE_MEMORY"}, std::pair{"host_memory", "SHARDFIT_HOST_MEMORY"}}) {
    const std::optional<std::string> sizes = take_text(options, name);
    if (!sizes) continue;
    const std::vector<std::string> list = split_list(*sizes);
    if (list.empty() ||
        !std::ranges::all_of(list, [](const std::string& size) { return parse_bytes(size).has_value(); })) {
      throw UserError(fmt::format("--{} is {}. Give a size such as 24GiB.", name, in_quotes(*sizes)));
    }
    launch.variables[variable] = *sizes;
  }
  if (const auto folder = take_text(options, "offload_dir")) launch.variables["SHARDFIT_OFFLOAD_DIR"] = *folder;
  if (const auto tier = take_choice(options, "offload", "host disk")) launch.variables["SHARDFIT_OFFLOAD"] = *tier;
  if (const auto device = take_choice(options, "device", "cpu cuda")) {
    launch.resources.device = *device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
    if (*device == "cpu") launch.variables["CUDA_VISIBLE_DEVICES"] = "";
  }
  std::optional<std::string> silence = take_text(options, "silence_timeout");
  if (!silence) silence = environment("SHARDFIT_SILENCE_TIMEOUT");
  if (silence) options.push_back("--silence_timeout=" + *silence);
  launch.silence_seconds = take_number(options, "silence_timeout", 1, 1'000'000, kScriptSilenceSeconds);
  launch.variables["SHARDFIT_SILENCE_TIMEOUT"] = std::to_string(launch.silence_seconds);
}

void read_node_options(Arguments& options, ScriptLaunch& launch) {
  const std::optional<int> gpus = take_count(options, "num_gpus", 1, 1024);
  const std::optional<int> ranks = take_count(options, "nproc", 1, 1024);
  if (gpus && ranks && gpus != ranks) throw UserError("--num_gpus and --nproc differ. Leave one of them out.");
  launch.resources.nproc = gpus ? gpus : ranks;
  if (const auto file = take_text(options, "hostfile")) launch.hostfile = *file;
  launch.include = take_text(options, "include").value_or("");
  launch.exclude = take_text(options, "exclude").value_or("");
  launch.nodes = take_count(options, "num_nodes", 1, 1 << 14);
  launch.node_rank = take_count(options, "node_rank", 0, (1 << 14) - 1);
  launch.master_address = take_text(options, "master_addr").value_or("");
  launch.master_port = take_count(options, "master_port", 1, 65535);
  if (const auto port = take_count(options, "ssh_port", 1, 65535)) launch.ssh_options = {"-p", std::to_string(*port)};
  if (take_flag(options, "no_ssh") && !launch.node_rank) throw UserError("--no_ssh needs --node_rank, from 0.");
  if (const auto launcher = take_text(options, "launcher");
      launcher && !config::is_one_of(lower(*launcher), "pdsh ssh")) {
    throw UserError(fmt::format(
        "--launcher {} is not offered. Start the ranks with it yourself, as in `srun shardfit run train.py`.",
        in_quotes(*launcher)));
  }
}

}  // namespace

int run_command(Arguments arguments) {
  ScriptLaunch launch;
  Arguments options = launch.options = take_launcher_options(arguments);
  if (arguments.empty()) throw UserError("run needs a script. Run `shardfit run --help`.");
  launch.script = std::move(arguments);

  const bool module = take_flag(options, "module");
  const bool program = take_flag(options, "no_python");
  if (module && program) throw UserError("give --module or --no_python, not both.");
  if (module || program) launch.kind = module ? ScriptLaunch::Kind::kModule : ScriptLaunch::Kind::kProgram;
  launch.passes_local_rank = !take_flag(options, "no_local_rank");
  read_node_options(options, launch);
  read_memory_options(options, launch);
  if (!options.empty()) log_note(fmt::format("these options have no effect: {}.", join(options)));
  return run_script(std::move(launch));
}

}  // namespace shardfit
