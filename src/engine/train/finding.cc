#include "train/finding.h"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "base/text.h"

namespace shardfit {
namespace {

using Kind = Finding::Kind;

constexpr std::size_t kMostNamed = 8;
constexpr char kSeparator = '\x1F';  // ASCII's unit separator, which no path is likely to hold.

std::string labelled(const char* noun, const std::vector<std::string>& items) {
  return fmt::format("{}{} {}", noun, items.size() == 1 ? "" : "s", first_few(items, kMostNamed));
}

std::string described(const Finding& finding) {
  if (finding.kind == Kind::kWeight) return "the weight " + finding.tensor;
  return finding.is_backward() ? "the gradient of " + finding.tensor : finding.tensor;
}

std::string remedy_in_fp16(const Finding& cause, const FailedStep& failed) {
  if (!cause.is_backward()) {
    return fmt::format(
        "This is a forward overflow: fp16 ends at 65,504, and no loss scale can help. Use bf16 or fp32{}.",
        failed.updates > 0 ? ", or a lower learning_rate" : "");
  }
  const std::string overflow =
      fmt::format("This is a backward overflow, at a loss scale of {:.10g}", failed.loss_scale);
  if (!failed.scale_is_dynamic) {
    return overflow + ", which is fixed. Set loss_scale to 0 in the DeepSpeed file's fp16 block, or use bf16.";
  }
  if (!failed.scale_can_shrink) return overflow + ", which is its minimum. Use bf16 or fp32.";
  return overflow +
         ", which was still falling. Train for more steps, lower initial_scale_power in a DeepSpeed file's "
         "fp16 block, or use bf16.";
}

std::string remedy(const Finding& cause, const FailedStep& failed) {
  if (failed.compute == DType::kFloat16) return remedy_in_fp16(cause, failed);
  return fmt::format("This is a {} overflow. {}", cause.is_backward() ? "backward" : "forward",
                     failed.updates == 0 ? "No update had been made, so check the model's weights, and those rows."
                                         : "Lower learning_rate, add warm-up, or check those rows.");
}

std::string cause_of(const FailedStep& failed) {
  const Finding* cause = nullptr;
  for (const std::optional<Finding>& finding : failed.findings) {
    if (finding && (cause == nullptr || finding->order() < cause->order())) cause = &*finding;
  }
  if (!failed.failed_again) {
    return fmt::format(
        "When that step was run again, with {}, all was finite. A fault that comes and goes points to "
        "the hardware: run `shardfit doctor`.",
        labelled("the row", failed.rows));
  }
  if (cause == nullptr) {
    return fmt::format(
        "Each rank's own tensors are finite, so a sum of them overflowed, with {}. Lower learning_rate, "
        "or check the model's weights.",
        labelled("the row", failed.rows));
  }

  std::vector<std::string> ranks;
  std::vector<std::string> rows;
  for (std::size_t rank = 0; rank < failed.findings.size(); ++rank) {
    const std::optional<Finding>& finding = failed.findings[rank];
    if (!finding || finding->order() != cause->order()) continue;
    ranks.push_back(std::to_string(rank));
    rows.insert(rows.end(), finding->rows.begin(), finding->rows.end());
  }
  return fmt::format("The first {} is in {}, on {}, with {}. {}", cause->fault, described(*cause),
                     labelled("rank", ranks), labelled("the row", rows.empty() ? failed.rows : rows),
                     remedy(*cause, failed));
}

}  // namespace

std::string to_text(const std::optional<Finding>& finding) {
  if (!finding) return "";
  std::string text = fmt::format("{1} {2} {3}{0}{4}", kSeparator, static_cast<int>(finding->kind), finding->station,
                                 finding->fault, finding->tensor);
  for (const std::string& row : finding->rows) text += kSeparator + row;
  return text;
}

std::optional<Finding> finding_from(const std::string& text) {
  if (text.empty()) return std::nullopt;
  std::istringstream fields(text);
  Finding finding;
  int kind = 0;
  fields >> kind >> finding.station >> std::ws;
  finding.kind = static_cast<Kind>(kind);
  std::getline(fields, finding.fault, kSeparator);
  std::getline(fields, finding.tensor, kSeparator);
  for (std::string row; std::getline(fields, row, kSeparator);) finding.rows.push_back(row);
  return finding;
}

std::string explain(const FailedStep& failed) {
  const std::string symptom =
      failed.failures > 0
          ? fmt::format("{} in a row were not finite, up to step {}", counted(failed.failures, "step"), failed.step)
          : fmt::format("no step was finite, up to the last one, step {}", failed.step);
  return fmt::format("{}, so the run stops without a result. {}", symptom, cause_of(failed));
}

}  // namespace shardfit
