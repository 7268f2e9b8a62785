#include "report/swift_log.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr const char* kArgumentsFile = "args.json";

// A path need not be UTF-8.
std::string text_of(const json& value, int indent = -1) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

// "5s", "1h 0m 5s".
std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  std::string text = fmt::format("{}s", whole % 60);
  if (whole >= 60) text = fmt::format("{}m {}", whole / 60 % 60, text);
  if (whole >= 3600) text = fmt::format("{}h {}", whole / 3600 % 24, text);
  return whole >= 86400 ? fmt::format("{}d {}", whole / 86400, text) : text;
}

double in_gib(Bytes size) { return std::round(size.count / 0x1p30 * 100) / 100; }

}  // namespace

SwiftLog::SwiftLog(const OutputSettings& output, int64_t total_steps)
    : dir_(std::filesystem::absolute(output.dir)), total_steps_(total_steps), lines_(dir_ / "logging.jsonl") {
  json arguments = output.arguments_json.empty() ? json::object() : json::parse(output.arguments_json);
  arguments["output_dir"] = dir_.string();
  write_file(dir_ / kArgumentsFile, text_of(arguments, 2) + "\n");
}

void SwiftLog::add(json entry, int64_t step, const Progress& progress, Bytes memory) {
  entry.erase("step");
  entry["global_step/max_steps"] = fmt::format("{}/{}", step, total_steps_);
  entry["elapsed_time"] = duration_text(progress.elapsed_seconds());
  entry["remaining_time"] = duration_text(progress.remaining_seconds());
  entry["memory(GiB)"] = in_gib(memory);
  entry["train_speed(s/it)"] = step > 0 ? progress.elapsed_seconds() / step : 0;
  lines_.append(text_of(entry));
}

void SwiftLog::add_checkpoint(const Path& folder) {
  for (const Path& file : {dir_ / kArgumentsFile, lines_.path()}) {
    std::error_code error;
    copy_file(file, folder / file.filename(), std::filesystem::copy_options::overwrite_existing, error);
    if (error) {
      throw RunError(fmt::format("{}: cannot be copied to {}: {}. Check the folder's free space and permissions.",
                                 file.string(), folder.string(), error.message()));
    }
  }
  last_checkpoint_ = std::filesystem::absolute(folder);
}

void SwiftLog::finish(int64_t step, Bytes memory) {
  lines_.append(text_of({{"last_model_checkpoint", last_checkpoint_.empty() ? json() : json(last_checkpoint_.string())},
                         {"best_model_checkpoint", nullptr},
                         {"best_metric", nullptr},
                         {"global_step", step},
                         {"memory", in_gib(memory)}}));
}

}  // namespace shardfit
