#include "report/history.h"

#include <fmt/core.h>

#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxNumbers = 256;

// NaN for null. Some loggers write their numbers, and "nan", as text.
std::optional<double> number_in(const json& value) {
  if (value.is_number()) return value.get<double>();
  if (value.is_null()) return NAN;
  if (!value.is_string()) return std::nullopt;
  const std::string_view text = value.get_ref<const std::string&>();
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> finite_at(const json& record, const char* key) {
  const std::optional<double> number = record.contains(key) ? number_in(record[key]) : std::nullopt;
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::string text_at(const json& record, const char* key) {
  const auto found = record.find(key);
  return found != record.end() && found->is_string() ? found->get<std::string>() : "";
}

bool is_charted(std::string_view key) {
  if (key.starts_with("eval_")) return !key.ends_with("_runtime") && !key.ends_with("_per_second");
  return key == "loss" || key == "grad_norm" || key == "learning_rate" || key == "loss_scale";
}

// Gives a line of either peer's log the keys of a record of log_history.
void use_trainer_keys(json& line) {
  if (line.contains("predict_loss")) {  // Older LLaMA-Factory writes null for what a line does not have.
    for (auto item = line.begin(); item != line.end();) item = item->is_null() ? line.erase(item) : std::next(item);
  }
  for (const auto& [theirs, ours] : {std::pair{"current_steps", "step"}, {"lr", "learning_rate"}}) {
    if (line.contains(theirs)) line[ours] = line[theirs];
  }
  if (const auto steps = split_list(text_at(line, "global_step/max_steps"), '/'); steps.size() == 2) {
    line["step"] = steps[0];
    line["total_steps"] = steps[1];
  }
}

class Reader {
 public:
  explicit Reader(Path file) : file_(std::move(file)) {}

  History read_state() {
    unit_ = "record";
    const json state = read_trainer_state(file_, [this](const json& record) {
      ++place_;
      add(record);
    });
    history_.total_steps = finite_at(state, "max_steps");
    history_.step = finite_at(state, "global_step").value_or(history_.step);
    return finish();
  }

  History read_lines() {
    File::open_for_reading(file_);  // Says why it cannot be.
    std::ifstream stream(file_);
    for (std::string text; std::getline(stream, text);) {
      ++place_;
      if (trim(text).empty()) continue;
      json line = parse_record(text);
      if (line.is_null() && stream.eof() && place_ > 1) break;
      if (line.is_null()) refuse("this is not one JSON object");
      use_trainer_keys(line);
      if (line.contains("step") || line.contains("loss")) add(line);  // ms-swift has other lines too.
    }
    if (place_ > 0 && history_.latest.empty()) refuse("no line up to here tells of a step");
    if (place_ == 0) history_.warnings.emplace_back("The log has no step yet.");
    return finish();
  }

 private:
  [[noreturn]] void refuse(std::string_view problem) const {
    throw UserError(fmt::format("{}, {} {}: {}. Check that this is a trainer's log, as it was written.", file_.string(),
                                unit_, place_, problem));
  }

  void add(const json& record) {
    const double step = finite_at(record, "step").value_or(NAN);
    if (!(step >= 0 && step < 0x1p53)) refuse("there is no step number");
    if (step < history_.step) go_back(step);
    history_.step = step;
    const double epoch = finite_at(record, "epoch").value_or(NAN);

    for (const auto& [key, value] : record.items()) {
      std::optional<double> number = number_in(value);
      if (!number && is_charted(key) && !key.starts_with("eval_")) refuse(fmt::format("{} is not a number", key));
      if (key == "loss" && hides_a_loss(record)) number = NAN;
      if (number) add_number(key, step, epoch, *number);
    }
    if (record.contains("skipped")) {
      for (const char* key : {"loss", "grad_norm"}) history_.curves[key].add(step, epoch, NAN);
      history_.latest["loss"] = NAN;
      if (history_.skips.size() < History::kMaxSkipsListed) {
        history_.skips.push_back({step, text_at(record, "skip_reason")});
      }
      ++history_.skipped_steps;
    }
    if (record.contains("diverged")) divergence_ = text_at(record, "diverged");
    if (record.contains("recovered")) divergence_.clear();
    if (record.contains("train_runtime") || record.contains("skipped_steps")) {
      history_.ended = true;
      history_.stopped_early = text_at(record, "stopped_early");
      history_.failed = text_at(record, "failed");
    }
  }

  void add_number(const std::string& key, double step, double epoch, double number) {
    if (history_.latest.size() < kMaxNumbers || history_.latest.contains(key)) history_.latest[key] = number;
    if (key == "total_steps" && std::isfinite(number)) history_.total_steps = number;
    if (!is_charted(key) || (history_.curves.size() >= History::kMaxCurves && !history_.curves.contains(key))) return;
    history_.curves[key].add(step, epoch, number);
  }

  // The Trainer's logging_nan_inf_filter logs 0 for steps none of whose losses was finite.
  bool hides_a_loss(const json& record) {
    const bool hides = number_in(record["loss"]) == 0.0 && record.contains("grad_norm") &&
                       !std::isfinite(number_in(record["grad_norm"]).value_or(0));
    hidden_losses_ += hides ? 1 : 0;
    return hides;
  }

  // A peer appends to its log after a resume.
  void go_back(double step) {
    for (auto& [key, curve] : history_.curves) curve.drop_from(step);
    history_.ended = false;
    if (std::exchange(went_back_, true)) return;
    history_.warnings.push_back(
        fmt::format("At {} {} the log goes back from step {} to {}, as after a resume. Of steps that it has twice, the "
                    "later values are shown.",
                    unit_, place_, history_.step, step));
  }

  History finish() {
    if (!divergence_.empty()) history_.warnings.push_back(fmt::format("The run has diverged: {}.", divergence_));
    if (hidden_losses_ > 0) {
      history_.warnings.push_back(fmt::format(
          "The loss is 0 and the gradient norm is not finite in {}. That is how the Hugging Face Trainer logs a loss "
          "that is not finite, so those are marked as such, and not drawn as 0.",
          counted(hidden_losses_, "record")));
    }
    return std::move(history_);
  }

  Path file_;
  const char* unit_ = "line";
  int64_t place_ = 0;
  History history_;
  int64_t hidden_losses_ = 0;
  std::string divergence_;
  bool went_back_ = false;
};

}  // namespace

History read_history(const Path& file) {
  return lower(file.extension().string()) == ".jsonl" ? Reader(file).read_lines() : Reader(file).read_state();
}

}  // namespace shardfit
