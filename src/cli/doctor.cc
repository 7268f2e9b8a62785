// `doctor`: checks this machine, and stores its rates for the plan's time model.
#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "hardware/calibration.h"
#include "hardware/gpu_probe.h"
#include "launch/examination.h"
#include "launch/module.h"
#include "report/checkup_report.h"
#include "run/inputs.h"

namespace shardfit {
namespace {

constexpr int64_t kMostRanks = 1024;

struct Options {
  ResourceSettings resources;
  bool as_json = false;
  bool store = true;
};

Options read_options(Arguments arguments) {
  Options options;
  options.as_json = take_flag(arguments, "json");
  // The portable ops are not what a job would run.
  options.store = !take_flag(arguments, "no-store") && environment("SHARDFIT_PORTABLE_OPS") != "1";
  ResourceSettings& resources = options.resources;
  if (const int64_t ranks = take_number(arguments, "nproc", 1, kMostRanks, 0); ranks > 0) resources.nproc = ranks;
  if (const std::optional<std::string> device = take_text(arguments, "device")) {
    if (device != "cpu" && device != "cuda") {
      throw UserError(fmt::format("--device is {}. Give cpu or cuda.", in_quotes(*device)));
    }
    resources.device = device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  }
  if (const std::optional<std::string> folder = take_text(arguments, "offload_dir")) {
    if (folder->empty()) throw UserError("--offload-dir needs a folder.");
    resources.offload_dir = std::filesystem::absolute(*folder);
  }
  if (!arguments.empty()) {
    throw UserError(fmt::format("doctor has no option {}. Run `shardfit doctor --help`.", in_quotes(arguments[0])));
  }
  return options;
}

// A job takes one CPU rank unless it is told otherwise, but it takes two to check the collectives.
int ranks_to_examine(const ResourceSettings& resources) {
  const bool asked = resources.nproc || environment("NPROC_PER_NODE");
  if (asked || choose_device(resources) == DeviceKind::kCuda) return local_rank_count(resources);
  return std::min(usable_cores(), 2);
}

Hardware probe(const Options& options, int local_ranks) {
  Job job;
  job.resources = options.resources;
  Hardware node = probe_hardware(job, local_ranks);
  check_engine_runs(node);
  return node;
}

// For each kind of device on this host. Returns the files.
std::vector<std::string> store_rates(const std::vector<Checkup>& ranks, const World& world, const Path& disk_folder) {
  std::map<std::string, std::vector<Checkup>> alike;
  for (const Checkup& rank : ranks) {
    if (rank.host == ranks[world.rank].host) alike[rank.hardware].push_back(rank);
  }
  std::vector<std::string> files;
  try {
    for (const auto& [hardware, members] : alike) {
      Rates rates = slowest_rates(members);
      if (world.size > world.local_size) rates.collective_seconds = 0;  // That of the network.
      files.push_back(store_calibration(calibration_folder(),
                                        {hardware, world.local_size, members[0].threads, rates, disk_folder}));
    }
  } catch (const RunError& error) {
    log_warning(fmt::format("the rates are not stored, so plans go on with assumed ones: {}", error.what()));
  }
  return files;
}

void conclude(const Options& options, DeviceKind kind, const World& world, const Checkup& own, const ShareText& share) {
  std::vector<Checkup> ranks;
  for (const std::string& text : share(encode_checkup(own))) ranks.push_back(decode_checkup(text));
  const int64_t failures = count_failures(ranks);
  std::vector<std::string> stored;
  if (options.store && failures == 0 && world.local_rank == 0) {
    stored = store_rates(ranks, world, options.resources.offload_dir);
  }
  if (world.rank == 0) {
    show_status("");
    if (kind == DeviceKind::kCpu && !options.resources.device) {
      log_note(fmt::format("no GPU is used: {}.", visible_gpus().problem));
    }
    if (std::ranges::any_of(ranks, &Checkup::crowded)) {
      log_warning(
          "other work took turns on the cores, so these rates are too low. Run doctor again on an idle machine.");
    }
    print_result(options.as_json ? checkup_json(kind, ranks, stored) : checkup_text(ranks, stored));
  }
  share("");  // The first rank to fail ends the others, so all must be done by then.
  if (failures > 0 && world.local_rank == 0) throw RunError(fmt::format("{} failed.", counted(failures, "check")));
}

void examine(const Options& options, const Hardware& node, const World& world, const FailRank& fail) {
  const auto examine_rank =
      reinterpret_cast<decltype(&shardfit_examine_rank)>(engine_symbol(node.kind, "shardfit_examine_rank"));
  examine_rank({world, node.kind, node.ranks[world.local_rank], options.resources.offload_dir,
                [&](const Checkup& own, const ShareText& share) { conclude(options, node.kind, world, own, share); },
                fail});
}

}  // namespace

int doctor_command(Arguments arguments) {
  const Options options = read_options(std::move(arguments));
  // A closed socket or a file size limit should come back as an error that can be explained.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  if (const std::optional<World> world = world_from_environment()) {
    examine(options, probe(options, world->local_size), *world,
            [&](const std::exception& error) { fail_rank(*world, error); });
    return kExitDone;
  }
  const int ranks = ranks_to_examine(options.resources);
  const Hardware node = probe(options, ranks);
  return launch_ranks(nodes_from_environment(), ranks,
                      [&](const World& world, const FailRank& fail) { examine(options, node, world, fail); });
}

}  // namespace shardfit
