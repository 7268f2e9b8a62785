#include "launch/world.h"

#include <fmt/core.h>
#include <sys/utsname.h>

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
    const auto value = parse_integer(word);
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

// A scheduler may start one process on each node only so that it starts the ranks there.
bool stands_for_a_node(const char* size) {
  return environment("NODE_RANK") && environment("NNODES") == environment(size) && !environment("LOCAL_RANK");
}

// torchrun and deepspeed.
World from_torch_variables() {
  const Variables variables{"RANK and WORLD_SIZE are set", "Start the ranks with torchrun --no-python, or unset both."};
  World world;
  world.size = variables.number("WORLD_SIZE", 1, kMostRanks);
  world.rank = variables.number("RANK", 0, world.size - 1);
  if (world.size == 1) return world;

  world.local_size = variables.number(either("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), 1, world.size, world.size);
  world.local_rank = variables.number("LOCAL_RANK", 0, world.local_size - 1);
  const char* node = either("GROUP_RANK", "CROSS_RANK");
  world.node_known = environment(node) || world.local_size == world.size;
  world.node = variables.number(node, 0, world.size - world.local_size, 0);
  world.address = variables.text("MASTER_ADDR");
  world.port = variables.number("MASTER_PORT", 1, kLastPort);
  world.launcher_serves_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  world.attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0");
  return world;
}

std::optional<World> from_mpirun() {
  const Variables variables{"OMPI_COMM_WORLD_RANK is set", "Start the ranks with Open MPI's mpirun, or unset it."};
  World world;
  world.size = variables.number("OMPI_COMM_WORLD_SIZE", 1, kMostRanks);
  if (world.size == 1 || stands_for_a_node("OMPI_COMM_WORLD_SIZE")) return std::nullopt;
  world.rank = variables.number("OMPI_COMM_WORLD_RANK", 0, world.size - 1);
  world.local_size = variables.number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, world.size);
  world.local_rank = variables.number("OMPI_COMM_WORLD_LOCAL_RANK", 0, world.local_size - 1);
  world.node_known = world.local_size == world.size;
  if (!world.node_known || environment("MASTER_ADDR")) {
    world.address =
        Variables{"mpirun started ranks on several hosts", "Add -x MASTER_ADDR=HOST, with the host of rank 0."}.text(
            "MASTER_ADDR");
  }
  world.port = variables.number("MASTER_PORT", 1, kLastPort, port_of_job(environment("PMIX_NAMESPACE").value_or("")));
  return world;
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
  if (environment("OMPI_COMM_WORLD_RANK")) return from_mpirun();
  return started_by_srun() ? from_srun() : std::nullopt;
}

Nodes nodes_from_environment() {
  const Variables variables{
      "NNODES asks for several nodes",
      "On each node set NODE_RANK to its number, from 0, and MASTER_ADDR to the address of node 0."};
  Nodes nodes{.count = variables.number("NNODES", 1, kMostNodes, 1)};
  if (nodes.count == 1) return nodes;
  nodes.index = variables.number("NODE_RANK", 0, nodes.count - 1);
  nodes.address = variables.text("MASTER_ADDR");
  nodes.port = variables.number("MASTER_PORT", 1, kLastPort, kUsualPort);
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
