#include "report/trainer_log.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace shardfit {
namespace {

double hundredths(double value) { return std::round(value * 100) / 100; }

Json line_of(const nlohmann::json& record, int64_t total_steps) {
  const int64_t step = record.at("step");
  Json line = {{"current_steps", step}, {"total_steps", total_steps}};
  for (const std::string key : {"loss", "grad_norm", "learning_rate", "loss_scale", "skipped", "skip_reason",
                                "eval_loss", "skipped_steps", "stopped_early", "diverged", "recovered", "failed"}) {
    if (record.contains(key)) line[key == "learning_rate" ? "lr" : key] = record[key];
  }
  for (const char* key : {"token_acc", "aux_loss", "expert_imbalance", "idle_experts"}) {
    if (record.contains(key)) line[key] = record[key];
  }
  if (record.contains("rewards/accuracies")) line["accuracy"] = record["rewards/accuracies"];
  for (const auto& [key, value] : record.items()) {
    if (key.starts_with("eval_") && key != "eval_runtime" && key != "eval_samples_per_second") line[key] = value;
  }
  line["epoch"] = record.at("epoch");
  line["percentage"] = total_steps > 0 ? hundredths(100.0 * step / total_steps) : 100;
  return line;
}

std::string text_of(const Json& line) { return line.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace

TrainerLog::TrainerLog(const Path& folder, int64_t total_steps, const Path& checkpoint)
    : total_steps_(total_steps), lines_(folder / kName, checkpoint) {}

void TrainerLog::add(const nlohmann::json& record, const Progress& progress, int64_t tokens, Bytes memory) {
  Json line = line_of(record, total_steps_);
  line["elapsed_time"] = format_duration(progress.elapsed_seconds());
  line["remaining_time"] = format_duration(progress.remaining_seconds());
  line["throughput"] = hundredths(progress.tokens_per_second());
  line["total_tokens"] = tokens;
  line["peak_bytes"] = memory.count;
  lines_.append(text_of(line));
}

void TrainerLog::restore(const nlohmann::json& record) {
  lines_.restore(record, text_of(line_of(record, total_steps_)));
}

}  // namespace shardfit
