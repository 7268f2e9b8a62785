// `preview`: rows as the model sees them.
#include <fmt/format.h>
#include <unistd.h>

#include "base/error.h"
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
  log_remarks({}, dataset.warnings);
  if (job.data.traits().rows == RowForm::kRelatedTexts) {
    for (int64_t example = 0; example < dataset.train_examples.count(dataset.train.count()); ++example) {
      print_result(as_json ? example_as_json_line(dataset, example) : example_as_text(dataset, example, tokenizer));
    }
    return kExitDone;
  }
  for (int64_t row = 0; row < dataset.train.count(); ++row) {
    print_result(as_json ? as_json_line(dataset.train, row) : as_text(dataset.train, row, tokenizer));
  }
  return kExitDone;
}

}  // namespace shardfit
