#include "report/plan_words.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"

namespace shardfit {

std::string wrapped(std::string_view lead, const std::string& sentence) {
  constexpr std::size_t kColumns = 100;
  std::string text;
  std::string line(lead);
  for (const std::string& word : split_list(sentence, ' ')) {
    if (line.size() > lead.size() && line.size() + 1 + word.size() > kColumns) {
      text += line + "\n";
      line.assign(lead.size(), ' ');
    }
    line += (line.size() > lead.size() ? " " : "") + word;
  }
  return text + line + "\n";
}

std::string count_text(int64_t count) {
  if (count >= 1'000'000'000) return fmt::format("{:.2f}B", count / 1e9);
  return count >= 1'000'000 ? fmt::format("{:.1f}M", count / 1e6) : with_commas(count);
}

std::string seconds_text(double seconds) {
  return fmt::format("{:.{}f} s", seconds, seconds >= 10 ? 0 : seconds >= 1 ? 1 : seconds >= 0.1 ? 2 : 3);
}

std::string hardware_text(const Hardware& hardware) {
  std::string text;
  if (hardware.kind == DeviceKind::kCpu) {
    text = counted(std::ssize(hardware.ranks), "CPU rank");
  } else {
    std::map<std::string, int64_t> cards;
    for (const RankHardware& rank : hardware.ranks) ++cards[rank.name];
    for (const auto& [name, count] : cards)
      text += fmt::format("{}{} x {}", text.empty() ? "" : " + ", with_commas(count), name);
  }
  return hardware.nodes.size() > 1 ? text + " in " + counted(std::ssize(hardware.nodes), "node") : text;
}

std::string time_span_text(double seconds) {
  if (seconds < 99.5) return seconds_text(seconds);
  const double minutes = std::round(seconds / 60);
  if (minutes < 60) return fmt::format("{:.0f} min", minutes);
  if (minutes < 48 * 60) return fmt::format("{:.0f} h {:.0f} min", std::floor(minutes / 60), std::fmod(minutes, 60));
  return fmt::format("{:.1f} days", minutes / (24 * 60));
}

std::string rate_text(double rate) {
  if (rate < 10) return fmt::format("{:.2g}", rate);
  const double unit = std::pow(10, std::max(std::floor(std::log10(rate)) - 2, 0.0));
  return with_commas(std::llround(std::round(rate / unit) * unit));
}

double seconds_to_show(const Plan& plan) {
  return plan.run_seconds().value_or(plan.step_seconds * kSamplesOfUnknownRun / static_cast<double>(plan.step_samples));
}

}  // namespace shardfit
