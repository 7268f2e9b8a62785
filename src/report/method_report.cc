#include "report/method_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "report/plan_report.h"
#include "report/plan_words.h"

namespace shardfit {
namespace {

class MethodTable {
 public:
  using Column = std::optional<Plan> MethodPlan::*;

  explicit MethodTable(const std::vector<MethodPlan>& methods) : methods_(methods) {}

  template <class Cell>
  void add(const std::string& label, const Cell& cell) {
    std::string line = fmt::format("  {:<36}", label);
    for (const MethodPlan& method : methods_) line += fmt::format("{:>15}", cell(method));
    text_ += line + "\n";
  }

  // A line with a figure of each plan that fits.
  template <class Figure>
  void add(const std::string& label, Column column, const Figure& figure) {
    add(label, [&](const MethodPlan& method) -> std::string {
      const std::optional<Plan>& plan = method.*column;
      return plan && plan->fits ? figure(*plan) : "-";
    });
  }

  void add_speed_and_memory(Column column) {
    add("  tokens/s", column, [](const Plan& plan) { return rate_text(plan.tokens_per_second()); });
    add("  device memory", column,
        [](const Plan& plan) { return format_bytes(std::ranges::max(plan.ranks, {}, &RankPlan::device).device); });
    add("  host memory", column, [](const Plan& plan) { return format_bytes(plan.host); });
    add("  state offloaded", column,
        [](const Plan& plan) { return fmt::format("{:.0f}%", std::ceil(100 * plan.offloaded_fraction)); });
  }

  void skip_line() { text_ += "\n"; }
  const std::string& text() const { return text_; }

 private:
  const std::vector<MethodPlan>& methods_;
  std::string text_;
};

const Plan& any_plan(const std::vector<MethodPlan>& methods) {
  for (const MethodPlan& method : methods) {
    if (method.plan) return *method.plan;
  }
  invariant_broken("a method has a plan", __FILE__, __LINE__);
}

std::string side_by_side(const std::vector<MethodPlan>& methods, const Plan& any) {
  MethodTable table(methods);
  table.add("", [](const MethodPlan& method) { return method.name; });
  table.add("Trained parameters",
            [](const MethodPlan& method) { return method.plan ? count_text(method.plan->trainable_parameters) : "-"; });
  table.skip_line();
  table.add(fmt::format("Samples of up to {}", counted(any.longest_row, "token")), [](const MethodPlan& method) {
    return !method.plan ? "refused" : method.plan->fits ? "fit" : "do not fit";
  });
  table.add_speed_and_memory(&MethodPlan::plan);
  table.add(any.total_steps ? "  the whole run" : fmt::format("  {} samples", with_commas(kSamplesOfUnknownRun)),
            &MethodPlan::plan, [](const Plan& plan) { return time_span_text(seconds_to_show(plan)); });
  table.skip_line();
  table.add("Longest sample, in tokens", &MethodPlan::longest,
            [](const Plan& plan) { return with_commas(plan.longest_row); });
  table.add_speed_and_memory(&MethodPlan::longest);
  return table.text();
}

}  // namespace

std::string methods_text(const std::vector<MethodPlan>& methods, const ModelSpec& spec) {
  const Plan& any = any_plan(methods);
  std::string text = wrapped(
      "Plan: ",
      fmt::format("{}, {} parameters, {}, on {}", spec.wrapper_type.empty() ? spec.model_type : spec.wrapper_type,
                  count_text(spec.parameters()), name_of(any.placement.compute), hardware_text(any.hardware)));
  text += "\n" + side_by_side(methods, any) + "\n";
  text += wrapped("  - ", fmt::format("Speeds are estimates, for steps of {}.", counted(any.step_samples, "sample")));
  const auto reaches_limit = [&spec](const MethodPlan& method) {
    return method.longest && method.longest->longest_row == spec.max_positions;
  };
  if (std::ranges::any_of(methods, reaches_limit)) {
    text += wrapped("  - ", fmt::format("The model was made for {} at most.", counted(spec.max_positions, "token")));
  }
  if (!any.hardware.nodes.front().host) {
    text += wrapped("  - ", "Host memory is taken to be unlimited. Give yours, as in --host-memory 64GiB.");
  }
  for (const MethodPlan& method : methods) {
    if (!method.plan) text += wrapped("  - ", fmt::format("{} is refused: {}", method.name, method.refusal));
  }
  text += "\n  For one of them in detail, or for what would make it fit, add:\n";
  for (const MethodPlan& method : methods) {
    if (method.plan) text += fmt::format("    {:<7}{}\n", method.name, method.flags);
  }
  return text;
}

std::string methods_json(const std::vector<MethodPlan>& methods) {
  const auto as_json = [](const std::optional<Plan>& plan) { return plan ? Json::parse(plan_json(*plan)) : Json(); };
  Json list = Json::array();
  for (const MethodPlan& method : methods) {
    list.push_back({{"method", lower(method.name)},
                    {"flags", method.flags},
                    {"refusal", method.plan ? Json() : Json(method.refusal)},
                    {"longest_row", method.longest ? method.longest->longest_row : 0},
                    {"plan", as_json(method.plan)},
                    {"plan_at_longest_row", as_json(method.longest)}});
  }
  return Json{{"methods", list}}.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardfit
