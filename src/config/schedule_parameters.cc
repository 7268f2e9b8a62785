#include "config/schedule_parameters.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace shardfit::config {
namespace {

struct Parameter {
  std::string_view schedules;  // Space-separated, as are the choices.
  std::string_view name;
  Range range{};
  std::string_view choices{};  // Empty for a number.
  bool takes_auto = false;
};

constexpr std::string_view kWithMinimum = "cosine_with_min_lr cosine_warmup_with_min_lr";
constexpr std::string_view kStableDecay = "warmup_stable_decay";
constexpr std::string_view kPlateau = "reduce_lr_on_plateau";
constexpr std::string_view kDeepSpeed = "WarmupLR WarmupDecayLR WarmupCosineLR";

constexpr Parameter kParameters[] = {
    {"cosine cosine_with_restarts cosine_with_min_lr cosine_warmup_with_min_lr warmup_stable_decay",
     "num_cycles",
     {.high = 1e12}},
    {kWithMinimum, "min_lr"},
    {kWithMinimum, "min_lr_rate", kShare},
    {"cosine_warmup_with_min_lr", "warmup_lr_rate", kShare},
    {"polynomial", "lr_end"},
    {"polynomial", "power"},
    {kStableDecay, "num_stable_steps", whole_numbers(0)},
    {kStableDecay, "num_decay_steps", whole_numbers(0)},
    {kStableDecay, "min_lr_ratio", kShare},
    {kStableDecay, "warmup_type", {}, "linear cosine 1-sqrt"},
    {kStableDecay, "decay_type", {}, "linear cosine 1-sqrt"},
    {kPlateau, "mode", {}, "min"},
    {kPlateau, "factor", kBelowOne},
    {kPlateau, "patience", whole_numbers(0)},
    {kPlateau, "threshold"},
    {kPlateau, "threshold_mode", {}, "rel abs"},
    {kPlateau, "cooldown", whole_numbers(0)},
    {kPlateau, "min_lr"},
    {kPlateau, "eps"},
    {"WarmupLR WarmupDecayLR", "warmup_min_lr", {}, {}, true},
    {"WarmupLR WarmupDecayLR", "warmup_max_lr", {}, {}, true},
    {kDeepSpeed, "warmup_num_steps", whole_numbers(0), {}, true},
    {kDeepSpeed, "warmup_type", {}, "log linear"},
    {kDeepSpeed, "last_batch_iteration", {}, "-1"},
    {"WarmupDecayLR WarmupCosineLR", "total_num_steps", whole_numbers(1), {}, true},
    {"WarmupCosineLR", "warmup_min_ratio", kShare},
    {"WarmupCosineLR", "cos_min_ratio", kShare},
};

void read_parameter(const Value& value, ScheduleSettings& schedule, Problems& problems) {
  std::vector<std::string> known;
  for (const Parameter& parameter : kParameters) {
    if (!is_one_of(schedule.type, parameter.schedules)) continue;
    known.emplace_back(parameter.name);
    if (parameter.name != value.name) continue;
    if (parameter.takes_auto && value.is_auto()) return;
    if (parameter.choices.empty() && parameter.range.holds(value)) {
      schedule.numbers[value.name] = value.number().value_or(0);
    } else if (is_one_of(value.text, parameter.choices)) {
      schedule.words[value.name] = value.text;
    } else {
      problems.expected(value,
                        parameter.choices.empty() ? parameter.range.described() : alternatives(parameter.choices));
    }
    return;
  }
  problems.add(value, fmt::format("the schedule {} has no such parameter; it takes {}.{}", schedule.type,
                                  known.empty() ? "none" : join(known), did_you_mean(value.name, known)));
}

}  // namespace

void read_schedule_parameters(const Value& parameters, double learning_rate, ScheduleSettings& schedule,
                              Problems& problems) {
  if (!parameters.is_map() && !parameters.is_empty()) {
    problems.expected(parameters, R"(a map of parameters, such as {"num_cycles": 2})");
    return;
  }
  for (const Value& value : parameters.items) {
    if (value.kind != Value::Kind::kNull && !value.is_comment()) read_parameter(value, schedule, problems);
  }

  if (is_one_of(schedule.type, kWithMinimum) &&
      (parameters.find("min_lr") == nullptr) == (parameters.find("min_lr_rate") == nullptr)) {
    problems.add(parameters, fmt::format("{} needs exactly one of min_lr and min_lr_rate, as in {{min_lr_rate: 0.1}}.",
                                         schedule.type));
  }
  const char* floor_name = schedule.type == "polynomial" ? "lr_end" : "min_lr";
  const auto floor = schedule.numbers.find(floor_name);
  const double lowest = floor != schedule.numbers.end() ? floor->second : schedule.type == "polynomial" ? 1e-7 : 0;
  if (lowest > learning_rate) {
    problems.add(parameters, fmt::format("{} is {}, above the learning_rate of {}, so the rate would rise. Lower it.",
                                         floor_name, lowest, learning_rate));
  }
}

}  // namespace shardfit::config
