#include "report/checkup_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::array kVerdicts = {"passed", "failed", "skipped"};

struct RateField {
  const char* key;
  double Rates::*rate;
  const char* label;
  double unit;
  const char* unit_name;
};

constexpr auto kRateFields = std::to_array<RateField>({
    {"fp32_peak_flops", &Rates::fp32_peak_flops, "peak of the cores, fp32", 1e9, "GFLOP/s"},
    {"half_peak_flops", &Rates::half_peak_flops, "peak of the cores, bf16", 1e9, "GFLOP/s"},
    {"fp32_flops", &Rates::fp32_flops, "matrix products, fp32", 1e9, "GFLOP/s"},
    {"half_flops", &Rates::half_flops, "matrix products, 16-bit", 1e9, "GFLOP/s"},
    {"fp32_attention_flops", &Rates::fp32_attention_flops, "attention, fp32", 1e9, "GFLOP/s"},
    {"half_attention_flops", &Rates::half_attention_flops, "attention, 16-bit", 1e9, "GFLOP/s"},
    {"memory", &Rates::memory, "AdamW on the device", 1e9, "GB/s"},
    {"host_memory", &Rates::host_memory, "AdamW on the host", 1e9, "GB/s"},
    {"host_copy", &Rates::host_copy, "copies to and from the host", 1e9, "GB/s"},
    {"link", &Rates::link, "collectives within a node", 1e9, "GB/s"},
    {"network", &Rates::network, "collectives across nodes", 1e9, "GB/s"},
    {"collective_seconds", &Rates::collective_seconds, "the smallest collective", 1e-6, "us"},
    {"disk", &Rates::disk, "offload disk", 1e9, "GB/s"},
});

Json rates_json(const Rates& rates) {
  Json json = Json::object();
  for (const RateField& field : kRateFields) {
    if (rates.*field.rate > 0) json[field.key] = rates.*field.rate;
  }
  return json;
}

Json rank_json(const Checkup& checkup) {
  Json checks = Json::array();
  for (const Check& check : checkup.checks) {
    checks.push_back({{"area", check.area},
                      {"name", check.name},
                      {"verdict", kVerdicts.at(static_cast<int>(check.verdict))},
                      {"detail", check.detail}});
  }
  return {{"host", checkup.host},
          {"hardware", checkup.hardware},
          {"threads", checkup.threads},
          {"memory_bytes", checkup.memory.count},
          {"rates", rates_json(checkup.rates)},
          {"crowded", checkup.crowded},
          {"checks", checks}};
}

// A detail may quote a path, which need not be UTF-8.
std::string dump(const Json& json, int indent) { return json.dump(indent, ' ', false, Json::error_handler_t::replace); }

// A line for each run of alike ranks.
std::string devices_text(const std::vector<Checkup>& ranks) {
  const auto describe = [&](std::size_t rank) {
    const Checkup& checkup = ranks[rank];
    return fmt::format("{}; {}, {} free{}", checkup.hardware, counted(checkup.threads, "thread"),
                       format_bytes(checkup.memory),
                       ranks.front().host == ranks.back().host ? "" : ", on " + checkup.host);
  };
  std::string text = "Devices\n";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && describe(last + 1) == describe(first)) ++last;
    const std::string label = first == last ? fmt::format("rank {}", first) : fmt::format("ranks {}-{}", first, last);
    text += fmt::format("  {:<13} {}\n", label, describe(first));
  }
  return text;
}

std::string area_text(const std::vector<Checkup>& ranks, const std::string& area) {
  std::set<std::string> passed;
  std::set<std::string> skipped;
  std::string failures;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Check& check : ranks[rank].checks) {
      if (check.area != area) continue;
      if (check.verdict == CheckResult::kPassed) passed.insert(check.name);
      if (check.verdict == CheckResult::kSkipped) skipped.insert(check.detail);
      if (check.verdict == CheckResult::kFailed)
        failures += fmt::format("    rank {}, {}: {}\n", rank, check.name, check.detail);
    }
  }
  std::vector<std::string> remarks(skipped.begin(), skipped.end());
  if (failures.empty() && !passed.empty()) remarks.insert(remarks.begin(), counted(std::ssize(passed), "check"));
  const char* verdict = !failures.empty() ? "FAILED" : passed.empty() ? "skipped" : "ok";
  return fmt::format("  {:<13} {}{}\n{}", area, verdict, remarks.empty() ? "" : ": " + join(remarks, "; "), failures);
}

// With the rank that lags, where one does: a throttled card, or a slow slot.
std::string rates_text(const std::vector<Checkup>& ranks) {
  constexpr double kLagging = 0.7;
  const Rates slowest = slowest_rates(ranks);
  std::string text = ranks.size() == 1 ? "Rates\n" : "Rates of the slowest rank, with all at work\n";
  for (const RateField& field : kRateFields) {
    const double value = slowest.*field.rate;
    if (value == 0) continue;
    text += fmt::format("  {:<28} {:>9.{}f} {}", field.label, value / field.unit, value < 10 * field.unit ? 2 : 1,
                        field.unit_name);
    const auto rate_of = [&](const Checkup& checkup) { return checkup.rates.*field.rate; };
    const double best = rate_of(*std::ranges::max_element(ranks, {}, rate_of));
    if (value < kLagging * best) {
      text += fmt::format("  (rank {}; the fastest has {:.1f})",
                          std::ranges::find(ranks, value, rate_of) - ranks.begin(), best / field.unit);
    }
    text += "\n";
  }
  return text;
}

}  // namespace

std::string encode_checkup(const Checkup& checkup) { return dump(rank_json(checkup), -1); }

Checkup decode_checkup(const std::string& text) {
  try {
    const Json json = Json::parse(text);
    Checkup checkup{json.at("host"), json.at("hardware"), json.at("threads"), {json.at("memory_bytes")}};
    for (const RateField& field : kRateFields) checkup.rates.*field.rate = json.at("rates").value(field.key, 0.0);
    checkup.crowded = json.at("crowded");
    for (const Json& check : json.at("checks")) {
      const std::string verdict = check.at("verdict");
      checkup.checks.push_back({check.at("area"), check.at("name"),
                                verdict == "passed"    ? CheckResult::kPassed
                                : verdict == "skipped" ? CheckResult::kSkipped
                                                       : CheckResult::kFailed,
                                check.at("detail")});
    }
    return checkup;
  } catch (const Json::exception&) {
    throw RunError("a rank's findings are unreadable. Run one version of shardfit on all nodes.");
  }
}

Rates slowest_rates(const std::vector<Checkup>& ranks) {
  Rates slowest;
  for (const RateField& field : kRateFields) {
    double& worst = slowest.*field.rate;
    for (const Checkup& rank : ranks) {
      const double value = rank.rates.*field.rate;
      const bool worse = field.rate == &Rates::collective_seconds ? value > worst : value < worst;
      if (value > 0 && (worst == 0 || worse)) worst = value;
    }
  }
  return slowest;
}

int64_t count_failures(const std::vector<Checkup>& ranks) {
  int64_t failures = 0;
  for (const Checkup& rank : ranks) failures += std::ranges::count(rank.checks, CheckResult::kFailed, &Check::verdict);
  return failures;
}

std::string checkup_text(const std::vector<Checkup>& ranks, const std::vector<std::string>& stored) {
  std::vector<std::string> areas;
  for (const Checkup& rank : ranks) {
    for (const Check& check : rank.checks) {
      if (std::ranges::find(areas, check.area) == areas.end()) areas.push_back(check.area);
    }
  }
  std::string text = devices_text(ranks) + "\nChecks\n";
  for (const std::string& area : areas) text += area_text(ranks, area);
  text += "\n" + rates_text(ranks);
  if (!stored.empty()) text += "\nPlans on this hardware now use these rates, from " + join(stored) + "\n";
  return text;
}

std::string checkup_json(DeviceKind kind, const std::vector<Checkup>& ranks, const std::vector<std::string>& stored) {
  Json json = {{"ok", count_failures(ranks) == 0},
               {"device", name_of(kind)},
               {"rates", rates_json(slowest_rates(ranks))},
               {"stored", stored},
               {"ranks", Json::array()}};
  for (const Checkup& rank : ranks) json["ranks"].push_back(rank_json(rank));
  return dump(json, 2) + "\n";
}

}  // namespace shardfit
