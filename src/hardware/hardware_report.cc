// The message in which a rank tells the others what it found: numbers separated by spaces, then the device's name.
#include <fmt/core.h>

#include <iomanip>
#include <map>
#include <sstream>

#include "base/error.h"
#include "hardware/hardware.h"

namespace shardfit {
namespace {

struct Report {
  DeviceKind kind = DeviceKind::kCpu;
  RankHardware rank;
  NodeHardware node;
};

// Shows `visit` every number of a report, in the order in which they are sent.
template <class Visit>
void each_number(Report& report, const Visit& visit) {
  auto& [kind, rank, node] = report;
  Rates& rates = rank.rates;
  const auto all = [&](auto&... fields) { (visit(fields), ...); };
  all(kind, rank.node, rank.budget.count, rank.compute_capability, rank.threads, rank.capacity,
      rank.taken_by_others.count);
  all(rates.fp32_flops, rates.half_flops, rates.memory, rates.link, rates.network, rates.network_share, rates.host_copy,
      rates.host_memory, rates.disk, rates.fp32_attention_flops, rates.half_attention_flops, rates.collective_seconds,
      rates.fp32_peak_flops, rates.half_peak_flops, rates.measured);
  all(node.host, node.offload_disk, node.output_disk, node.one_disk, node.memory, node.pooled);
}

void put(std::ostream& out, const auto& number) { out << number << ' '; }
void put(std::ostream& out, DeviceKind kind) { put(out, kind == DeviceKind::kCuda); }
void put(std::ostream& out, std::optional<Bytes> size) { put(out, size ? size->count : -1); }

void get(std::istream& in, auto& number) { in >> number; }
void get(std::istream& in, DeviceKind& kind) {
  bool cuda = false;
  in >> cuda;
  kind = cuda ? DeviceKind::kCuda : DeviceKind::kCpu;
}
void get(std::istream& in, std::optional<Bytes>& size) {
  int64_t count = -1;
  in >> count;
  if (count >= 0) size = Bytes{count};
}

}  // namespace

std::string hardware_report(const Hardware& node, int local_rank, int node_index) {
  Report report{node.kind, node.ranks.at(local_rank), node.nodes.at(0)};
  report.rank.node = node_index;
  std::ostringstream out;
  out.precision(17);  // Enough to restore any double.
  each_number(report, [&](const auto& field) { put(out, field); });
  out << std::quoted(report.rank.name);
  return out.str();
}

Hardware join_hardware_reports(const std::vector<std::string>& reports) {
  Hardware hardware;
  std::map<int, int> node_numbers;  // A launcher's numbers may have gaps.
  for (const std::string& text : reports) {
    const std::size_t rank = hardware.ranks.size();
    Report report;
    std::istringstream in(text);
    each_number(report, [&](auto& field) { get(in, field); });
    if (!(in >> std::quoted(report.rank.name))) {
      throw RunError(
          fmt::format("Rank {}'s hardware report is unreadable. Run one version of shardfit on all nodes.", rank));
    }
    if (rank == 0) hardware.kind = report.kind;
    if (report.kind != hardware.kind) {
      throw UserError(
          fmt::format("Rank 0 would run on {}, but rank {} on {}. Check that node's driver, or pass --device.",
                      name_of(hardware.kind), rank, name_of(report.kind)));
    }
    // A node's ranks looked at about the same time, so the first speaks for all.
    const auto [number, is_new] = node_numbers.try_emplace(report.rank.node, hardware.nodes.size());
    if (is_new) hardware.nodes.push_back(report.node);
    report.rank.node = number->second;
    hardware.ranks.push_back(std::move(report.rank));
  }
  return hardware;
}

}  // namespace shardfit
