// `preview`: rows as the model sees them.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "generate/answer_text.h"
#include "run/inputs.h"
#include "run/preparation.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultRows = 3;
constexpr int64_t kMostRows = 1'000'000'000;

std::string as_text(const TokenRows& rows, int64_t row, const Tokenizer& tokenizer) {
  const bool colored = isatty(STDOUT_FILENO) == 1 && !environment("NO_COLOR");
  const auto ids = rows.ids(row);
  const auto labels = rows.labels(row);
  std::string text = fmt::format("--- {}: {}, {} learned ({})\n", rows.origin(row), counted(std::ssize(ids), "token"),
                                 rows.sizes()[row].targets, colored ? "green" : "in ⟦ ⟧");
  for (std::size_t begin = 0, end = 0; begin < ids.size(); begin = end) {
    const bool learned = labels[begin] != kNoLabel;
    while (end < ids.size() && (labels[end] != kNoLabel) == learned) ++end;
    const std::string piece = without_controls(tokenizer.decode(ids.subspan(begin, end - begin)));
    text += !learned ? piece : colored ? "\x1b[32m" + piece + "\x1b[0m" : "⟦" + piece + "⟧";
  }
  return text + "\n";
}

std::string as_json_line(const TokenRows& rows, int64_t row) {
  return fmt::format("{{\"input_ids\": [{}], \"labels\": [{}]}}\n", fmt::join(rows.ids(row), ", "),
                     fmt::join(rows.labels(row), ", "));
}

std::string example_as_text(const Dataset& dataset, int64_t example, const Tokenizer& tokenizer) {
  const Examples& examples = dataset.train_examples;
  const auto rows = examples.rows_of(example);
  const bool scored = !examples.scores.empty();
  std::string text =
      fmt::format("--- {}: {}{}\n", dataset.train.origin(rows.front()), counted(std::ssize(rows), "text"),
                  scored ? fmt::format(", label {}", examples.scores[example]) : "");
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto ids = dataset.train.ids(rows[i]);
    const char* role = i == 0 ? "anchor" : i > 1 ? "negative" : scored ? "pair" : "positive";
    text +=
        fmt::format("[{}, {}]\n{}\n", role, counted(std::ssize(ids), "token"), without_controls(tokenizer.decode(ids)));
  }
  return text;
}

std::string example_as_json_line(const Dataset& dataset, int64_t example) {
  const Examples& examples = dataset.train_examples;
  std::vector<std::string> texts;
  for (const int64_t row : examples.rows_of(example)) {
    texts.push_back(fmt::format("[{}]", fmt::join(dataset.train.ids(row), ", ")));
  }
  return fmt::format("{{\"input_ids\": [{}]{}}}\n", join(texts),
                     examples.scores.empty() ? "" : fmt::format(", \"label\": {}", examples.scores[example]));
}

std::string totals_text(const char* part, const TokenRows& rows, bool has_labels) {
  if (rows.count() == 0) return "";
  std::vector<int64_t> lengths;
  lengths.reserve(rows.sizes().size());
  int64_t tokens = 0;
  int64_t learned = 0;
  for (const RowSize row : rows.sizes()) {
    lengths.push_back(row.tokens);
    tokens += row.tokens;
    learned += row.targets;
  }
  std::ranges::sort(lengths);
  const auto within = [&lengths](int64_t percent) {
    return with_commas(lengths[ceil_div(std::ssize(lengths) * percent, 100) - 1]);
  };
  return fmt::format("=== {}: {}, {}{}\n    Lengths: shortest {}, median {}, 95th percentile {}, longest {}\n", part,
                     counted(rows.count(), has_labels ? "row" : "text"), counted(tokens, "token"),
                     has_labels ? fmt::format(", {} learned", with_commas(learned)) : "", with_commas(lengths.front()),
                     within(50), within(95), within(100));
}

// Reads all that `train` would, which then finds it in the token cache.
// `warnings` become those of all rows.
void count_all(const Preparation& inputs, bool as_json, std::vector<std::string>& warnings) {
  const Job& job = inputs.prepared().job;
  DataSettings lenient = job.data;
  lenient.max_dropped_rows = 1;
  try {
    Dataset all = load_dataset(lenient, job.embedding, inputs.tokenizer(), inputs.facts(), usable_cores());
    inputs.check_positions(all);
    warnings = all.warnings;
    const RowTally& tally = all.tally;
    const bool has_labels = !job.data.traits().gives_vector;
    const std::string text = fmt::format("=== Read: {}, {} cut, {} left out\n", counted(tally.read, "row"),
                                         with_commas(tally.cut), with_commas(tally.left_out())) +
                             totals_text("Training", all.train, has_labels) +
                             totals_text("Evaluation", all.evaluation, has_labels);
    as_json ? log_line(std::string(trim(text))) : print_result(text);
    check_losses(tally, job.data, {});
  } catch (const UserError& error) {
    warnings.push_back(fmt::format("`train` would refuse this job. {}", error.what()));
  }
}

}  // namespace

int preview_command(Arguments arguments) {
  const Dialect dialect = take_dialect(arguments);
  const bool as_json = take_flag(arguments, "json");
  const int64_t count = take_number(arguments, "rows", 1, kMostRows, kDefaultRows);
  const Preparation inputs(load_job(arguments, Purpose::kPreview, local_rank_count, dialect), Purpose::kPreview);
  const Job& job = inputs.prepared().job;
  const Tokenizer& tokenizer = inputs.tokenizer();
  Dataset dataset = preview_dataset(job.data, job.embedding, tokenizer, inputs.facts(), count);
  inputs.check_positions(dataset);
  if (job.data.traits().rows == RowForm::kRelatedTexts) {
    for (int64_t example = 0; example < dataset.train_examples.count(dataset.train.count()); ++example) {
      print_result(as_json ? example_as_json_line(dataset, example) : example_as_text(dataset, example, tokenizer));
    }
  } else {
    for (int64_t row = 0; row < dataset.train.count(); ++row) {
      print_result(as_json ? as_json_line(dataset.train, row) : as_text(dataset.train, row, tokenizer));
    }
  }
  count_all(inputs, as_json, dataset.warnings);
  log_remarks({}, dataset.warnings);
  return kExitDone;
}

}  // namespace shardfit
