#include "report/run_folder.h"

#include <fmt/core.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "report/history.h"
#include "report/job_summary.h"
#include "report/run_info.h"
#include "report/run_summary.h"
#include "report/state_file.h"
#include "report/swift_log.h"
#include "report/trainer_log.h"

namespace shardfit {
namespace {

bool has(const Path& folder, const char* name) {
  std::error_code ignored;
  return is_regular_file(folder / name, ignored);
}

// Of the folders named `prefix`, a number and perhaps "-...", the one with the highest number.
std::optional<Path> newest(const Path& folder, std::string_view prefix) {
  std::optional<std::pair<int64_t, Path>> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix) || !entry.is_directory(ignored)) continue;
    const auto number = parse_integer(name.substr(prefix.size(), name.find('-', prefix.size()) - prefix.size()));
    if (number && (!found || *number > found->first)) found = {*number, entry.path()};
  }
  return found ? std::optional(found->second) : std::nullopt;
}

double rounded(double value) { return std::strtod(fmt::format("{:.6g}", value).c_str(), nullptr); }

// [step, epoch, value], and for a merged point also [lowest, highest, first step, finite values, other values].
Json points_of(const Curve& curve) {
  Json points = Json::array();
  for (const Curve::Point& point : curve.points()) {
    Json row = {point.last_step, rounded(point.last_epoch), rounded(point.mean)};
    if (point.finite + point.gaps > 1) {
      row.insert(row.end(), {rounded(point.low), rounded(point.high), point.first_step, point.finite, point.gaps});
    }
    points.push_back(std::move(row));
  }
  return points;
}

void add_history(const History& history, Json& run) {
  run["status"] = !history.failed.empty()          ? "failed"
                  : !history.stopped_early.empty() ? "stopped"
                  : history.ended                  ? "finished"
                                                   : "unfinished";
  run["reason"] = history.failed + history.stopped_early;
  run["step"] = history.step;
  run["total_steps"] = history.total_steps.value_or(NAN);
  run["latest"] = history.latest;
  run["curves"] = Json::object();
  for (const auto& [key, curve] : history.curves) run["curves"][key] = points_of(curve);
  run["skipped_steps"] = history.skipped_steps;
  run["skips"] = Json::array();
  for (const SkippedStep& skip : history.skips) run["skips"].push_back({{"step", skip.step}, {"reason", skip.reason}});
  run["warnings"] = history.warnings;
}

// What the page computes with is taken by type, so that a damaged file is named here and does not break the page.
template <typename T>
Json typed(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null() ? Json(object[key].get<T>()) : Json();
}

Json numbers(const Json& object, std::initializer_list<const char*> keys) {
  Json result;
  for (const char* key : keys) result[key] = typed<double>(object, key);
  return result;
}

void add_plan(const Json& plan, Json& run) {
  Json ranks = Json::array();
  for (const Json& rank : plan.at("ranks")) {
    ranks.push_back({{"device", rank.at("device").get<std::string>()},
                     {"budget", rank.at("device_budget_bytes").get<double>()},
                     {"tiers", Json::object()}});
  }
  for (const Json& buffer : plan.at("buffers")) {
    for (const Json& rank : buffer.at("ranks")) {
      Json& bytes = ranks.at(rank.get<std::size_t>())["tiers"][buffer.at("tier").get<std::string>()]
                                                     [buffer.at("category").get<std::string>()];
      bytes = (bytes.is_null() ? 0 : bytes.get<double>()) + buffer.at("bytes").get<double>();
    }
  }
  run["plan"] = numbers(plan, {"stage", "parameters", "trainable_parameters", "step_seconds"});
  run["plan"].update({{"device", plan.at("device").get<std::string>()},
                      {"reasons", plan.at("reasons").get<std::vector<std::string>>()},
                      {"warnings", plan.at("warnings").get<std::vector<std::string>>()},
                      {"ranks", std::move(ranks)}});
}

void add_info(const Json& info, Json& run) {
  run["name"] = info.at("name").get<std::string>();
  for (const auto& [key, value] : info.at("settings").items()) run["settings"][key] = value;
  const Json& lengths = info.at("lengths");
  run["lengths"]["bin_tokens"] = lengths.at("bin_tokens").get<double>();
  for (const char* split : {"train", "evaluation"}) {
    const Json& rows = lengths.at(split);
    if (rows.is_null()) continue;
    run["lengths"][split] = numbers(rows, {"rows", "tokens", "targets", "shortest", "median", "p95", "longest"});
    run["lengths"][split]["bins"] = rows.at("bins").get<std::vector<double>>();
  }
}

void add_results(const Json& results, Json& run) {
  run["results"] = numbers(results, {"train_runtime", "train_tokens", "share_of_peak", "resumed_from_step"});
  run["results"]["measured"] = typed<std::vector<double>>(results, "measured_peak_bytes");
  if (!results.contains("phase_seconds")) return;
  for (const PhaseColumn& phase : kPhases) {
    run["results"]["phases"].push_back(
        {{"label", phase.label}, {"seconds", results["phase_seconds"].at(phase.key).get<std::vector<double>>()}});
  }
}

void add_file(const Path& folder, const char* name, void (*add)(const Json&, Json&), Json& run) {
  if (!has(folder, name)) return;
  try {
    add(read_json_object(folder / name), run);
  } catch (const Json::exception&) {
    throw UserError(fmt::format("{}: this is not as shardfit writes it. Move it away to get a report without it.",
                                (folder / name).string()));
  }
}

std::string name_of(const RunFiles& files) {
  const std::string log = files.log.filename();
  const bool usual = log.empty() || log == StateFile::kName || log == TrainerLog::kName || log == SwiftLog::kName;
  return usual ? folder_name(files.folder) : log;
}

}  // namespace

RunFiles find_run(const Path& given) {
  std::error_code ignored;
  if (!is_directory(given, ignored)) {
    File::open_for_reading(given);  // Says what is wrong with it.
    return {given.has_parent_path() ? given.parent_path() : ".", given};
  }
  // Our own log is always current, while a trainer_state.json beside it may be an earlier run's.
  if (has(given, "plan.json")) return {given, has(given, TrainerLog::kName) ? given / TrainerLog::kName : Path(), true};
  for (const char* name : {StateFile::kName, SwiftLog::kName, TrainerLog::kName}) {
    if (has(given, name)) return {given, given / name};
  }
  if (const auto version = newest(given, "v")) return find_run(*version);
  if (const auto checkpoint = newest(given, "checkpoint-"); checkpoint && has(*checkpoint, StateFile::kName)) {
    return {given, *checkpoint / StateFile::kName};
  }
  throw UserError(fmt::format("{}: there is no run here: no {}, {}, {} or checkpoint. Give a run's output_dir.",
                              given.string(), TrainerLog::kName, SwiftLog::kName, StateFile::kName));
}

Json describe_run(const RunFiles& files) {
  Json run = {{"name", name_of(files)}, {"source", files.log.filename().string()}, {"ours", files.ours}};
  const History history = files.log.empty() ? History() : read_history(files.log);
  add_history(history, run);
  std::error_code error;
  if (const auto written = last_write_time(files.log, error); !error) {
    run["silent_seconds"] = std::chrono::duration<double>(std::chrono::file_clock::now() - written).count();
  }
  if (!files.ours) return run;
  add_file(files.folder, "plan.json", add_plan, run);
  add_file(files.folder, kRunInfoFile, add_info, run);
  // Until this run has ended, any results are an earlier run's.
  if (history.ended && history.failed.empty()) add_file(files.folder, "train_results.json", add_results, run);
  return run;
}

}  // namespace shardfit
