#include "hardware/calibration.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "hardware/machine.h"

namespace shardfit {
namespace {

constexpr int kFormat = 1;
constexpr double kLeastValue = 1e-9;  // Outside these, a figure is neither a rate nor a time.
constexpr double kLargestValue = 1e18;
constexpr double kMostCores = 1 << 16;

// What a rank's rate is proportional to, when the same machine is divided in another way.
enum class Scales { kWithDevice, kWithThreads, kWithShareOfNode, kNot };

struct Field {
  const char* name;
  double Rates::*rate;
  Scales scales;
};

constexpr std::array<Field, 12> kFields{{{"fp32_peak_flops", &Rates::fp32_peak_flops, Scales::kWithDevice},
                                         {"half_peak_flops", &Rates::half_peak_flops, Scales::kWithDevice},
                                         {"fp32_flops", &Rates::fp32_flops, Scales::kWithDevice},
                                         {"half_flops", &Rates::half_flops, Scales::kWithDevice},
                                         {"fp32_attention_flops", &Rates::fp32_attention_flops, Scales::kWithDevice},
                                         {"half_attention_flops", &Rates::half_attention_flops, Scales::kWithDevice},
                                         {"memory", &Rates::memory, Scales::kWithDevice},
                                         {"host_memory", &Rates::host_memory, Scales::kWithThreads},
                                         {"host_copy", &Rates::host_copy, Scales::kNot},
                                         {"link", &Rates::link, Scales::kNot},
                                         {"collective_seconds", &Rates::collective_seconds, Scales::kNot},
                                         {"disk", &Rates::disk, Scales::kWithShareOfNode}}};

// x86 gives a model's name, which in a virtual machine may be as vague as "AMD EPYC". Arm gives a part's number.
std::string processor_name() {
  std::vector<std::string> parts;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const std::size_t colon = line.find(':');
    if (colon == std::string::npos) continue;
    const std::string_view key = trim(std::string_view(line).substr(0, colon));
    const std::string_view value = trim(std::string_view(line).substr(colon + 1));
    if (key == "model name") parts.emplace(parts.begin(), value);
    if (key == "cpu family" || key == "model" || key == "CPU implementer" || key == "CPU part") {
      parts.push_back(fmt::format("{} {}", key == "cpu family" ? "family" : key, value));
    }
  }
  return parts.empty() ? "unknown processor" : join(parts);
}

std::string file_prefix(std::string_view hardware) {
  constexpr std::size_t kLongest = 160;
  std::string name;
  for (const unsigned char c : lower(hardware.substr(0, kLongest))) {
    if (std::isalnum(c) != 0) {
      name += static_cast<char>(c);
    } else if (!name.ends_with('-')) {
      name += '-';
    }
  }
  return name + "_";
}

// Throws UserError.
Calibration read_calibration(const Path& file) {
  const Json json = read_json_object(file);
  const auto number = [&](const char* key, double least, double most) {
    const auto found = json.find(key);
    if (found == json.end() || !found->is_number() || *found < least || *found > most) {
      throw UserError(fmt::format("{}: \"{}\" is missing or out of range.", file.string(), key));
    }
    return found->get<double>();
  };
  number("format", kFormat, kFormat);
  Calibration stored;
  stored.local_ranks = static_cast<int>(number("local_ranks", 1, kMostCores));
  stored.threads = static_cast<int>(number("threads", 1, kMostCores));
  for (const Field& field : kFields) {
    if (json.contains(field.name)) stored.rates.*field.rate = number(field.name, kLeastValue, kLargestValue);
  }
  if (const auto folder = json.find("disk_folder"); folder != json.end() && folder->is_string()) {
    stored.disk_folder = folder->get<std::string>();
  }
  return stored;
}

// Those that suit `local_ranks` and `threads` best come last.
std::vector<Calibration> stored_for(const Path& folder, const std::string& hardware, int local_ranks, int threads) {
  std::vector<Calibration> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const Path& file = entry->path();
    if (!file.filename().string().starts_with(file_prefix(hardware)) || file.extension() != ".json") continue;
    try {
      found.push_back(read_calibration(file));
    } catch (const std::runtime_error& problem) {
      log_warning(fmt::format("stored rates are not used. {} Remove the file, or run `shardfit doctor` again.",
                              problem.what()));
    }
  }
  std::ranges::sort(found, std::greater(), [&](const Calibration& stored) {
    return std::tuple(std::abs(stored.local_ranks - local_ranks), std::abs(stored.threads - threads),
                      stored.local_ranks, stored.threads);
  });
  return found;
}

bool on_one_disk(const Path& a, const Path& b) {
  std::error_code error;
  if (b.empty() || !std::filesystem::exists(a, error)) return false;
  const std::optional<DiskSpace> first = disk_space(a);
  const std::optional<DiskSpace> second = disk_space(b);
  return first && second && first->file_system == second->file_system;
}

void apply(const Calibration& stored, const Hardware& node, const Path& offload_dir, RankHardware& rank) {
  for (const Field& field : kFields) {
    double value = stored.rates.*field.rate;
    if (value == 0 || (field.rate == &Rates::disk && !on_one_disk(stored.disk_folder, offload_dir))) continue;
    if (field.scales == Scales::kWithThreads ||
        (field.scales == Scales::kWithDevice && node.kind == DeviceKind::kCpu)) {
      value *= static_cast<double>(rank.threads) / stored.threads;
    } else if (field.scales == Scales::kWithShareOfNode) {
      value *= stored.local_ranks / static_cast<double>(node.ranks.size());
    }
    rank.rates.*field.rate = value;
  }
  rank.rates.network = std::min(rank.rates.network, rank.rates.link);
  rank.rates.network_share = std::min(rank.rates.network_share, rank.rates.link);
  rank.rates.measured = true;
}

}  // namespace

std::string hardware_name(DeviceKind kind, const RankHardware& rank) {
  static const std::string processor = processor_name();
  return kind == DeviceKind::kCpu ? processor : fmt::format("{} with {}", rank.name, processor);
}

Path calibration_folder() {
  const Path root = cache_root();
  return root.empty() ? root : root / "rates";
}

Path store_calibration(const Path& folder, const Calibration& calibration) {
  if (folder.empty()) throw RunError("there is no cache folder. Set SHARDFIT_CACHE or HOME.");
  Json json = {{"format", kFormat},
               {"hardware", calibration.hardware},
               {"local_ranks", calibration.local_ranks},
               {"threads", calibration.threads}};
  for (const Field& field : kFields) {
    if (const double value = calibration.rates.*field.rate; value > 0) json[field.name] = value;
  }
  if (calibration.rates.disk > 0) json["disk_folder"] = calibration.disk_folder.string();
  Path file = folder / fmt::format("{}{}x{}.json", file_prefix(calibration.hardware), calibration.local_ranks,
                                   calibration.threads);
  write_file(file, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  return file;
}

void calibrate(Hardware& node, const Path& folder, const Path& offload_dir) {
  if (folder.empty()) return;
  std::string hardware;
  std::vector<Calibration> stored;
  for (RankHardware& rank : node.ranks) {
    if (std::string own = hardware_name(node.kind, rank); own != hardware) {
      hardware = std::move(own);
      stored = stored_for(folder, hardware, static_cast<int>(node.ranks.size()), rank.threads);
    }
    // A nearer one overwrites a farther one, but for what it lacks: one rank alone measures no link.
    for (const Calibration& calibration : stored) apply(calibration, node, offload_dir, rank);
  }
}

}  // namespace shardfit
