#include "launch/world.h"

#include <fmt/core.h>
#include <sys/utsname.h>

#include <array>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "launch/slurm.h"

namespace shardfit {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kMostNodes = 1 << 14;
constexpr int kLastPort = 65535;
constexpr int kUsualPort = 29500;
constexpr int64_t kFirstSpecialStep = 0xFFFFFFF0;  // Slurm's batch, extern and interactive steps count down from 2^32.

// The variables of one way to launch. `reason` says why they are needed, and `remedy` how to get them.
struct Variables {
  std::string_view reason;
  std::string_view remedy;

  std::string text(const char* name) const {
    if (auto value = environment(name)) return *std::move(value);
    throw UserError(fmt::format("{}, but {} is not set. {}", reason, name, remedy));
  }

  int number(const char* name, int least, int most, std::optional<int> fallback = std::nullopt) const {
    if (fallback && !environment(name)) return *fallback;
    const std::string word = text(name);
    // torchrun's range of nodes, MIN:MAX, is a number where the two are the same.
    const std::string_view first = trim(word).substr(0, trim(word).find(':'));
    const auto value = parse_integer(trim(word) == fmt::format("{0}:{0}", first) ? first : trim(word));
    if (!value || *value < least || *value > most) {
      throw UserError(fmt::format("the environment variable {} is {}. Set it to a whole number from {} to {}.", name,
                                  in_quotes(word), least, most));
    }
    return static_cast<int>(*value);
  }
};

const char* either(const char* preferred, const char* other) { return environment(preferred) ? preferred : other; }

// Jobs that share a host should not share a port. This one is below those that the kernel gives out.
int port_of_job(const std::string& job) {
  if (job.empty()) return kUsualPort;
  int port = 0;
  for (const char symbol : job) port = (port * 31 + static_cast<uint8_t>(symbol)) % 9973;
  return 20'000 + port;
}

// Kubeflow describes the nodes to torchrun, which reads PET_NAME as the default of its option.
const char* node_variable(const char* name, const char* for_torchrun) {
  return !environment(name) && environment(for_torchrun) ? for_torchrun : name;
}

// A scheduler may start one process on each node only so that it starts the ranks there.
bool stands_for_a_node(const char* size) {
  if (environment("LOCAL_RANK")) return false;
  if (environment("NODE_RANK") && environment("NNODES") == environment(size)) return true;
  // A PyTorchJob's RANK counts its pods, and its WORLD_SIZE the ranks that they are to start.
  return std::string_view(size) == "WORLD_SIZE" && (environment("PET_NNODES") || environment("PET_NODE_RANK"));
}

// A host's own name will not do, although it often has a loopback address: the other hosts resolve it otherwise.
bool names_loopback(std::string_view address) {
  return address == kLoopback || address == "localhost" || address == "::1";
}

// torchrun and deepspeed.
World from_torch_variables() {
  const Variables variables{"RANK and WORLD_SIZE are set",
                            "Start the ranks with torchrun --no-python. If they count nodes, give the same numbers as "
                            "NODE_RANK and NNODES too."};
  World world;
  world.size = variables.number("WORLD_SIZE", 1, kMostRanks);
  world.rank = variables.number("RANK", 0, world.size - 1);
  world.attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0");
  if (world.size == 1) return world;

  const char* local_size = either("LOCAL_WORLD_SIZE", "LOCAL_SIZE");
  world.local_size = variables.number(local_size, 1, world.size, world.size);
  world.local_rank = variables.number("LOCAL_RANK", 0, world.local_size - 1);
  const char* node = either("GROUP_RANK", "CROSS_RANK");
  world.node_known = environment(node) || world.local_size == world.size;
  world.node = variables.number(node, 0, world.size - world.local_size, 0);
  world.address = variables.text("MASTER_ADDR");
  world.one_machine = (environment(local_size) && world.local_size == world.size) || names_loopback(world.address);
  world.port = variables.number("MASTER_PORT", 1, kLastPort);
  world.launcher_serves_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return world;
}

// How one family of MPI launchers tells a process its place.
struct MpiVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  const char* passing = "";  // The option that passes a variable to all ranks, if they do not all inherit it.

  bool are_set() const { return environment(rank) && environment(local_rank); }
};

// Open MPI, MVAPICH, Hydra (MPICH and Intel MPI) and IBM's jsrun.
constexpr std::array kMpiLaunchers = {
    MpiVariables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                 "OMPI_COMM_WORLD_LOCAL_SIZE", "-x "},
    MpiVariables{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
                 "MV2_COMM_WORLD_LOCAL_SIZE"},
    MpiVariables{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    MpiVariables{"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"}};

// Any other, such as Cray's. srun sets some of these too, and says more in its own.
constexpr MpiVariables kPmi{"PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"};

std::optional<World> from_mpi(const MpiVariables& names) {
  const std::string reason = fmt::format("{} is set", names.rank);
  const Variables variables{reason, "Start the ranks with mpirun or torchrun, or unset it to train alone."};
  World world;
  world.size = variables.number(names.size, 1, kMostRanks);
  if (world.size == 1 || stands_for_a_node(names.size)) return std::nullopt;
  world.rank = variables.number(names.rank, 0, world.size - 1);

  const bool meets_on_loopback = names_loopback(environment("MASTER_ADDR").value_or(""));
  if (meets_on_loopback && !environment(names.local_rank)) {
    world.local_size = world.size;
    world.local_rank = world.rank;
  } else {
    world.local_size = variables.number(names.local_size, 1, world.size);
    world.local_rank = variables.number(names.local_rank, 0, world.local_size - 1);
  }
  world.node_known = world.local_size == world.size;
  world.one_machine = world.node_known || meets_on_loopback;
  if (!world.one_machine) {
    const std::string remedy =
        fmt::format("Give the launcher {}MASTER_ADDR=HOST, with the host of rank 0.", names.passing);
    world.address = Variables{reason + " for ranks on several hosts", remedy}.text("MASTER_ADDR");
  }
  world.port = variables.number("MASTER_PORT", 1, kLastPort, port_of_job(environment("PMIX_NAMESPACE").value_or("")));
  return world;
}

// These give a process its number, but not enough to find the others. Each would train alone, into the same folder.
void refuse_other_launchers() {
  for (const char* rank :
       {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK"}) {
    if (environment(rank).value_or("0") == "0" || environment("NODE_RANK")) continue;
    throw UserError(
        fmt::format("{} says that this process is one of several, but not where the others are. Start one on each "
                    "node with NNODES, NODE_RANK and MASTER_ADDR, or unset it to train alone.",
                    rank));
  }
}

// An sbatch script and an interactive shell have SLURM_PROCID and SLURM_NTASKS too, but no other tasks to meet.
bool started_by_srun() {
  const std::optional<std::string> step = environment(either("SLURM_STEP_ID", "SLURM_STEPID"));
  if (!environment("SLURM_PROCID") || environment("SLURM_PTY_PORT")) return false;
  if (!step) return environment("SLURM_STEP_NODELIST") || environment("SLURM_STEP_NUM_TASKS");
  const int64_t id = parse_integer(*step).value_or(-1);
  return id >= 0 && id < kFirstSpecialStep;
}

// The step's own variables come first: the others may describe the whole allocation.
std::optional<World> from_srun() {
  const Variables variables{"srun started this process",
                            "Let srun pass its variables on, or start the ranks with torchrun."};
  World world;
  const char* size = either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS");
  world.size = variables.number(size, 1, kMostRanks, 1);
  if (world.size == 1 || stands_for_a_node(size)) return std::nullopt;
  world.rank = variables.number("SLURM_PROCID", 0, world.size - 1);

  const char* layout = either("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE");
  const auto tasks = slurm_tasks_per_node(variables.text(layout), world.size);
  if (!tasks) {
    throw UserError(
        fmt::format("the environment variable {} is {}, which is not a list such as \"4(x2),3\" that adds up to {}. {}",
                    layout, in_quotes(variables.text(layout)), counted(world.size, "task"), variables.remedy));
  }
  const auto nodes = static_cast<int>(tasks->size());
  world.node = nodes == 1 ? 0 : variables.number("SLURM_NODEID", 0, nodes - 1);
  world.local_size = (*tasks)[world.node];
  world.local_rank = variables.number("SLURM_LOCALID", 0, world.local_size - 1);

  if (auto address = environment("MASTER_ADDR")) {
    world.address = *std::move(address);
  } else if (nodes > 1) {
    const std::string list = variables.text("SLURM_STEP_NODELIST");
    const std::optional<std::string> first = first_slurm_host(list);
    if (!first) {
      throw UserError(
          fmt::format("the environment variable SLURM_STEP_NODELIST is {}, which is not a list such as \"gpu[01-04]\". "
                      "Set MASTER_ADDR to the host of task 0.",
                      in_quotes(list)));
    }
    world.address = *first;
  }
  world.one_machine = nodes == 1 || names_loopback(world.address);
  const std::string job = environment("SLURM_JOB_ID").value_or("") + environment("SLURM_STEP_ID").value_or("");
  world.port = variables.number("MASTER_PORT", 1, kLastPort, port_of_job(job));
  return world;
}

}  // namespace

// From the innermost launcher out: srun may have started mpirun's daemons, and either of them torchrun.
std::optional<World> world_from_environment() {
  if (environment("RANK") && environment("WORLD_SIZE")) {
    return stands_for_a_node("WORLD_SIZE") ? std::nullopt : std::optional(from_torch_variables());
  }
  for (const MpiVariables& names : kMpiLaunchers) {
    if (names.are_set()) return from_mpi(names);
  }
  if (started_by_srun()) return from_srun();
  if (environment("SLURM_PTY_PORT")) return std::nullopt;  // A shell, with the variables of srun's MPI plug-in.
  if (environment(kPmi.rank) && environment(kPmi.size)) return from_mpi(kPmi);
  refuse_other_launchers();
  return std::nullopt;
}

Nodes nodes_from_environment() {
  const char* count = node_variable("NNODES", "PET_NNODES");
  const std::string reason = fmt::format("{} asks for several nodes", count);
  const Variables variables{
      reason, "On each node set NODE_RANK to its number, from 0, and MASTER_ADDR to the address of node 0."};
  const char* index = node_variable("NODE_RANK", "PET_NODE_RANK");
  if (!environment(count) && environment("PET_NODE_RANK")) {
    throw UserError("PET_NODE_RANK is set, but PET_NNODES is not. Set it to the number of nodes.");
  }
  Nodes nodes{.count = variables.number(count, 1, kMostNodes, 1)};
  if (nodes.count == 1) return nodes;
  nodes.index = variables.number(index, 0, nodes.count - 1);
  nodes.address = variables.text(node_variable("MASTER_ADDR", "PET_MASTER_ADDR"));
  nodes.port = variables.number(node_variable("MASTER_PORT", "PET_MASTER_PORT"), 1, kLastPort, kUsualPort);
  nodes.one_machine = names_loopback(nodes.address);
  return nodes;
}

std::string host_name() {
  utsname names{};
  SHARDFIT_ASSERT(uname(&names) == 0);
  return names.nodename;
}

std::vector<int> nodes_by_host(const std::vector<std::string>& hosts) {
  std::map<std::string_view, int> numbers;
  std::vector<int> nodes;
  nodes.reserve(hosts.size());
  for (const std::string& host : hosts)
    nodes.push_back(numbers.emplace(host, static_cast<int>(numbers.size())).first->second);
  return nodes;
}

}  // namespace shardfit
