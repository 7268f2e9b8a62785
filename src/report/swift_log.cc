#include "report/swift_log.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/own_files.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

using nlohmann::json;

// "5s", "1h 0m 5s".
std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  std::string text = fmt::format("{}s", whole % 60);
  if (whole >= 60) text = fmt::format("{}m {}", whole / 60 % 60, text);
  if (whole >= 3600) text = fmt::format("{}h {}", whole / 3600 % 24, text);
  return whole >= 86400 ? fmt::format("{}d {}", whole / 86400, text) : text;
}

double in_gib(Bytes size) { return std::round(size.count / 0x1p30 * 100) / 100; }

json swift_line_of(json record, int64_t total_steps) {
  record["global_step/max_steps"] = fmt::format("{}/{}", record.at("step").get<int64_t>(), total_steps);
  record.erase("step");
  return record;
}

}  // namespace

SwiftLog::SwiftLog(const OutputSettings& output, int64_t total_steps, const Path& checkpoint)
    : dir_(std::filesystem::absolute(output.dir)), total_steps_(total_steps), lines_(dir_ / kName, checkpoint) {
  json arguments = output.arguments_json.empty() ? json::object() : json::parse(output.arguments_json);
  arguments["output_dir"] = dir_.string();
  arguments_ = json_text(arguments, 2) + "\n";
  OwnFiles(dir_).write(kArgumentsFile, arguments_, OwnFiles::Part::kLogs);
}

void SwiftLog::add(const json& record, const Progress& progress, Bytes memory) {
  json line = swift_line_of(record, total_steps_);
  line["elapsed_time"] = duration_text(progress.elapsed_seconds());
  line["remaining_time"] = duration_text(progress.remaining_seconds());
  line["memory(GiB)"] = in_gib(memory);
  line["train_speed(s/it)"] = progress.seconds_per_step();
  lines_.append(json_text(line));
}

void SwiftLog::restore(const json& record) { lines_.restore(record, json_text(swift_line_of(record, total_steps_))); }

void SwiftLog::copy_to(const Path& checkpoint) const {
  write_file(checkpoint / kArgumentsFile, arguments_);
  lines_.file().copy_to(File::create(checkpoint / kName), {});
}

void SwiftLog::finish(int64_t step, Bytes memory, const Path& last_checkpoint,
                      const std::optional<BestCheckpoint>& best) {
  lines_.append(json_text({{"last_model_checkpoint", last_checkpoint.empty() ? json() : json(last_checkpoint.string())},
                           {"best_model_checkpoint", best ? json(absolute(best->folder).string()) : json()},
                           {"best_metric", best ? json(best->metric) : json()},
                           {"global_step", step},
                           {"memory", in_gib(memory)}}));
}

}  // namespace shardfit
