#include "doctor/examination.h"

#include <ATen/Parallel.h>

#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "doctor/workbench.h"
#include "hardware/calibration.h"
#include "launch/binding.h"

namespace shardfit {
namespace {

// Ranks that start or answer later than this are a fault in themselves.
constexpr std::chrono::seconds kPatience{120};

}  // namespace

void examine_rank(const ExaminationRequest& request, const Platform& platform) {
  // Declared outside the try block, because a failure must end the process before any of them is destroyed.
  std::optional<Rendezvous> rendezvous;
  ShareText share;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collectives> collectives;
  std::optional<Workbench> workbench;
  try {
    const World& world = request.world;
    const RankHardware& hardware = request.hardware;
    const Rendezvous& ranks = rendezvous.emplace(world, kPatience);
    share = [&ranks](const std::string& text) { return ranks.share(text); };
    if (request.kind == DeviceKind::kCpu) bind_to_cores(world, hardware.threads, share);
    at::set_num_threads(hardware.threads);
    backend = platform.backend(world, hardware);
    collectives = world.size == 1 ? std::make_unique<NoCollectives>() : platform.connect(ranks);
    Workbench& bench = workbench.emplace(request, *backend, *collectives, share);

    Checkup checkup{host_name(), hardware_name(request.kind, hardware), hardware.threads, hardware.budget};
    for (const auto& [status, examine] : {std::pair{"Checking the ops", &examine_arithmetic},
                                          {"Checking copies", &examine_copies},
                                          {"Checking collectives", &examine_collectives},
                                          {"Checking the disk", &examine_disk}}) {
      if (world.rank == 0) show_status(status);
      examine(bench, checkup);
    }
    request.conclude(checkup, share);
  } catch (const c10::Error& error) {
    request.fail(RunError(error.what_without_backtrace()));
  } catch (const std::exception& error) {
    request.fail(error);
  }
}

}  // namespace shardfit
