#include "run/run_script.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/line.h"
#include "base/text.h"
#include "config/document.h"
#include "hardware/gpu_probe.h"
#include "hardware/hardware.h"
#include "launch/hosts.h"
#include "launch/world.h"

namespace shardfit {
namespace {

constexpr const char* kUsualHostfile = "/job/hostfile";
constexpr int kUsualMasterPort = 29500;
constexpr int kSlotsOfACpu = 1024;

Path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

// It lies with the engine's modules. See launch/module.h.
Path deepspeed_api_folder() {
  const Path beside = own_program().parent_path();
  const Path modules = environment("SHARDFIT_MODULES").value_or(beside.parent_path() / "lib/shardfit");
  for (const Path& folder : {beside, modules}) {
    if (is_file(folder / "deepspeed_api/deepspeed/__init__.py")) return absolute(folder) / "deepspeed_api";
  }
  throw UserError(fmt::format("{} has no folder deepspeed_api. Install or build shardfit again.", modules.string()));
}

std::string python_on_path() {
  for (const std::string& folder : split_list(environment("PATH").value_or(""), ':')) {
    for (const char* name : {"python", "python3"}) {
      const Path python = Path(folder) / name;
      if (is_file(python) && access(python.c_str(), X_OK) == 0) return python;
    }
  }
  throw UserError("there is no python on the PATH. Activate the environment that the script needs.");
}

Program script_rank(const ScriptLaunch& launch, const World& world) {
  Program program{.label = fmt::format("rank {}", world.rank), .words = {}, .variables = launch.variables};
  if (launch.kind != ScriptLaunch::Kind::kProgram) program.words = {python_on_path(), "-u"};
  if (launch.kind == ScriptLaunch::Kind::kModule) program.words.emplace_back("-m");
  program.words.push_back(launch.script.front());
  if (launch.passes_local_rank) program.words.push_back(fmt::format("--local_rank={}", world.local_rank));
  program.words.insert(program.words.end(), launch.script.begin() + 1, launch.script.end());

  ProgramVariables& variables = program.variables;
  const auto inherited = environment("PYTHONPATH");
  variables["PYTHONPATH"] = deepspeed_api_folder().string() + (inherited ? ":" + *inherited : "");
  variables["RANK"] = std::to_string(world.rank);
  variables["WORLD_SIZE"] = std::to_string(world.size);
  variables["LOCAL_RANK"] = std::to_string(world.local_rank);
  variables["LOCAL_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(world.local_size);
  variables["CROSS_RANK"] = std::to_string(world.node);
  variables["MASTER_ADDR"] = world.address;
  if (world.port > 0) variables["MASTER_PORT"] = std::to_string(world.port);
  if (!environment("OMP_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] = std::to_string(std::max(usable_cores() / world.local_size, 1));
  }
  if (world.local_size == world.size) {  // Nothing need listen beyond loopback.
    variables["GLOO_SOCKET_IFNAME"] = "lo";
    variables["NCCL_SOCKET_IFNAME"] = "=lo";
  }
  return program;
}

std::vector<Host> hosts_of(const ScriptLaunch& launch) {
  const bool chooses = !launch.include.empty() || !launch.exclude.empty();
  if (!launch.include.empty() && !launch.exclude.empty()) throw UserError("give --include or --exclude, not both.");
  if (chooses && (launch.nodes || launch.resources.nproc)) {
    throw UserError("--include and --exclude say which slots run. Leave --num_nodes, --num_gpus and --nproc out.");
  }
  std::vector<Host> hosts;
  if (launch.hostfile) {
    hosts = parse_hostfile(config::read_text_file(*launch.hostfile), *launch.hostfile);
  } else if (chooses) {
    unsetenv("CUDA_VISIBLE_DEVICES");  // The slots are the machine's own numbers.
    const bool on_gpus = choose_device(launch.resources) == DeviceKind::kCuda;
    if (!on_gpus && launch.include.find(':') == std::string::npos) {
      throw UserError("there is no GPU to choose among. Give the number of ranks as --nproc N.");
    }
    hosts = {{"localhost", first_slots(on_gpus ? static_cast<int>(visible_gpus().gpus.size()) : kSlotsOfACpu)}};
  } else {
    if (launch.nodes.value_or(1) > 1 && !launch.node_rank) {
      throw UserError("--num_nodes needs a --hostfile, or on each node --node_rank and --master_addr.");
    }
    return std::vector<Host>(launch.nodes.value_or(1), {"localhost", first_slots(local_rank_count(launch.resources))});
  }
  if (chooses) return choose_slots(hosts, launch.include + launch.exclude, /*exclude=*/launch.include.empty());

  if (launch.nodes.value_or(0) > std::ssize(hosts)) {
    throw UserError(
        fmt::format("--num_nodes asks for more than the hostfile's {}.", counted(std::ssize(hosts), "host")));
  }
  hosts.resize(launch.nodes.value_or(hosts.size()));
  for (Host& host : hosts) host.slots = first_slots(launch.resources.nproc.value_or(host.slots.size()));
  return hosts;
}

// Those that DeepSpeed passes on, shardfit's own, and the lines of .deepspeed_env.
ProgramVariables variables_for_other_nodes() {
  ProgramVariables variables;
  const auto add = [&variables](std::string_view line) {
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos || line.starts_with('#')) return;
    variables[std::string(trim(line.substr(0, equals)))] = trim(line.substr(equals + 1));
  };
  for (char** variable = environ; *variable != nullptr; ++variable) {
    for (const char* prefix : {"NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", "SHARDFIT_", "PATH="}) {
      if (std::string_view(*variable).starts_with(prefix)) add(*variable);
    }
  }
  for (const std::string& folder : {environment("HOME").value_or("."), std::string(".")}) {
    const Path file = Path(folder) / environment("DS_ENV_FILE").value_or(".deepspeed_env");
    if (!is_file(file)) continue;
    for (const std::string& line : split_list(config::read_text_file(file), '\n')) add(line);
  }
  return variables;
}

std::vector<Program> nodes_over_ssh(const ScriptLaunch& launch, const std::vector<Host>& hosts) {
  std::vector<Program> programs;
  programs.reserve(hosts.size());
  for (const Host& host : hosts) {
    Program node{"the node " + host.name, {own_program(), "run"}, variables_for_other_nodes()};
    node.words.insert(node.words.end(), launch.options.begin(), launch.options.end());
    node.words.insert(node.words.end(), {"--node_rank", std::to_string(programs.size())});
    node.words.insert(node.words.end(), launch.script.begin(), launch.script.end());
    programs.push_back(over_ssh(node, host.name, launch.ssh_options));
  }
  return programs;
}

std::vector<Program> ranks_of_node(ScriptLaunch launch, const std::vector<Host>& hosts) {
  World world;
  world.node = launch.node_rank.value_or(0);
  if (world.node >= std::ssize(hosts)) {
    throw UserError(fmt::format("--node_rank is {}, but the job has {}. Give a --hostfile or --num_nodes.", world.node,
                                counted(std::ssize(hosts), "node")));
  }
  world.size = 0;
  for (int node = 0; node < std::ssize(hosts); ++node) {
    if (node == world.node) world.rank = world.size;
    world.size += static_cast<int>(hosts[node].slots.size());
  }
  const std::vector<int>& slots = hosts[world.node].slots;
  world.local_size = static_cast<int>(slots.size());
  if (hosts.size() > 1) {
    if (!launch.hostfile && launch.master_address.empty()) {
      throw UserError("several nodes need --master_addr, the address of node 0.");
    }
    const std::string& first = hosts.front().name;  // May be user@host.
    world.address = launch.master_address.empty() ? first.substr(first.find('@') + 1) : launch.master_address;
  }
  world.port = launch.master_port.value_or(hosts.size() > 1 ? kUsualMasterPort : Listener(/*loopback_only=*/true).port);

  launch.variables["CROSS_SIZE"] = std::to_string(hosts.size());
  if (choose_device(launch.resources) == DeviceKind::kCuda) {
    if (!launch.include.empty() || !launch.exclude.empty()) {
      std::string& visible = launch.variables["CUDA_VISIBLE_DEVICES"];
      for (const int slot : slots) visible += fmt::format("{}{}", visible.empty() ? "" : ",", slot);
    } else if (slots.size() > visible_gpus().gpus.size()) {
      throw UserError(fmt::format("{} need a GPU each, but this node shows {}. Start fewer, or use --device cpu.",
                                  counted(world.local_size, "rank"), counted(std::ssize(visible_gpus().gpus), "GPU")));
    }
  }
  std::vector<Program> programs;
  for (; world.local_rank < world.local_size; ++world.local_rank, ++world.rank) {
    programs.push_back(script_rank(launch, world));
  }
  return programs;
}

}  // namespace

int run_script(ScriptLaunch launch) {
  if (launch.kind == ScriptLaunch::Kind::kFile && !is_there(launch.script.front())) {
    throw UserError(fmt::format("there is no file {}. For a module give --module, and for a program --no_python.",
                                in_quotes(launch.script.front(), 400)));
  }
  // A scheduler that starts one process on each node leaves the ranks to us, and says so with --node_rank.
  if (const std::optional<World> world = launch.node_rank ? std::nullopt : world_from_environment()) {
    become(script_rank(launch, *world));
  }
  if (const Nodes nodes = launch.node_rank ? Nodes{} : nodes_from_environment(); nodes.count > 1) {
    launch.nodes = nodes.count;
    launch.node_rank = nodes.index;
    launch.master_address = nodes.address;
    launch.master_port = nodes.port;
  } else if (!launch.hostfile && is_file(kUsualHostfile)) {
    launch.hostfile = kUsualHostfile;
  }
  const std::vector<Host> hosts = hosts_of(launch);
  const bool starts_others = hosts.size() > 1 && !launch.node_rank;
  return run_programs(starts_others ? nodes_over_ssh(launch, hosts) : ranks_of_node(launch, hosts),
                      std::chrono::seconds(launch.silence_seconds));
}

}  // namespace shardfit
