// `preview`: rows as the model sees them.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "dataset/stored_images.h"
#include "generate/answer_text.h"
#include "rows/image_source.h"
#include "rows/media_files.h"
#include "rows/texts.h"
#include "run/inputs.h"
#include "run/preparation.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultRows = 3;
constexpr int64_t kMostRows = 1'000'000'000;

// One sequence of a row.
struct Shown {
  std::string name;  // Empty if it is the only one.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  std::vector<float> weights;
  std::vector<RowImage> images;
};

std::vector<Shown> sequences_of(const TokenRows& rows, int64_t row) {
  const Fork fork = rows.fork(row);
  const auto first = [fork](auto all) {
    return std::vector(all.begin(), all.empty() || fork.second == 0 ? all.end() : all.begin() + fork.second);
  };
  const auto second = [fork](auto all) {
    std::vector kept(all.begin(), all.end());
    if (!kept.empty()) kept.erase(kept.begin() + fork.shared, kept.begin() + fork.second);
    return kept;
  };
  std::vector<Shown> shown{
      {fork.second > 0 ? "chosen" : "", first(rows.ids(row)), first(rows.labels(row)), first(rows.weights(row))}};
  if (fork.second > 0)
    shown.push_back({"rejected", second(rows.ids(row)), second(rows.labels(row)), second(rows.weights(row))});
  for (const StoredImage& stored : rows.stored_images(row)) {
    RowImage image{stored.record, stored.source()};
    int32_t& at = image.record.place.first_token;
    const bool is_in_second = fork.second > 0 && at >= fork.second;
    if (!is_in_second) shown.front().images.push_back(image);
    if (is_in_second) at -= fork.second - fork.shared;
    if (is_in_second || at < fork.shared) shown.back().images.push_back(std::move(image));
  }
  return shown;
}

std::string image_line(const RowImage& image) {
  const ImageRecord& record = image.record;
  const ImageResize& seen = record.steps().back();
  return fmt::format("    The image {}: {}x{}, seen as {}x{}, {}\n", image_name(image.source), record.facts.width,
                     record.facts.height, seen.width, seen.height, counted(record.tokens, "token"));
}

std::string images_as_json(const std::vector<RowImage>& images) {
  Json all = Json::array();
  for (const auto& [record, source] : images) {
    all.push_back({{"path", is_inline_image(source) ? Json() : Json(source)},
                   {"width", record.facts.width},
                   {"height", record.facts.height},
                   {"resized_width", record.steps().back().width},
                   {"resized_height", record.steps().back().height},
                   {"first_token", record.place.first_token},
                   {"tokens", record.tokens}});
  }
  return all.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::string as_text(const Dataset& dataset, int64_t row, RowForm form, const Tokenizer& tokenizer) {
  const bool colored = isatty(STDOUT_FILENO) == 1 && !environment("NO_COLOR");
  std::string text;
  for (Shown& shown : sequences_of(dataset.train, row)) {
    const std::span<const int32_t> ids = shown.ids;
    if (form == RowForm::kRated) shown.name = dataset.train_examples.scores[row] > 0 ? "desirable" : "undesirable";
    text += fmt::format("--- {}: {}{}{}, {} learned ({})\n", dataset.train.origin(row), shown.name,
                        shown.name.empty() ? "" : ", ", counted(std::ssize(ids), "token"), count_targets(shown.labels),
                        colored ? "green" : "in ⟦ ⟧");
    for (const RowImage& image : shown.images) text += image_line(image);
    auto image = shown.images.begin();
    const auto weight_at = [&shown](std::size_t at) {
      return shown.labels[at] == kNoLabel ? 0.0F : shown.weights.empty() ? 1.0F : shown.weights[at];
    };
    for (std::size_t begin = 0, end = 0; begin < ids.size(); begin = end) {
      const std::size_t next_image = image == shown.images.end() ? ids.size() : image->record.place.first_token;
      if (begin == next_image) {
        text += fmt::format("{}×{}", tokenizer.decode(ids.subspan(begin, 1)), image->record.tokens);
        end += (image++)->record.tokens;
        continue;
      }
      const float weight = weight_at(begin);
      while (end < next_image && weight_at(end) == weight) ++end;
      const std::string piece = without_controls(tokenizer.decode(ids.subspan(begin, end - begin)));
      text += weight == 0 ? piece : fmt::format("{}{}{}", colored ? "\x1b[32m" : "⟦", piece, colored ? "\x1b[0m" : "⟧");
      if (weight != 0 && weight != 1) text += fmt::format("×{}", weight);
    }
    text += '\n';
  }
  return text;
}

std::string as_json_line(const Dataset& dataset, int64_t row, RowForm form) {
  std::vector<std::string> fields;
  for (const Shown& shown : sequences_of(dataset.train, row)) {
    const std::string prefix = shown.name.empty() ? "" : shown.name + "_";
    fields.push_back(fmt::format(R"("{0}input_ids": [{1}], "{0}labels": [{2}])", prefix, fmt::join(shown.ids, ", "),
                                 fmt::join(shown.labels, ", ")));
    if (!shown.images.empty()) fields.push_back(fmt::format(R"("{}images": {})", prefix, images_as_json(shown.images)));
    if (!shown.weights.empty())
      fields.push_back(fmt::format(R"("{}loss_scale": [{}])", prefix, fmt::join(shown.weights, ", ")));
  }
  const std::vector<float>& scores = dataset.train_examples.scores;
  if (form == RowForm::kRated) fields.push_back(fmt::format(R"("label": {})", scores[row] > 0));
  if (form == RowForm::kPair && scores[row] != 0) fields.push_back(fmt::format(R"("margin": {})", scores[row]));
  return "{" + join(fields) + "}\n";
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

std::string totals_text(const char* part, const TokenRows& rows, const TaskTraits& task) {
  if (rows.count() == 0) return "";
  const bool has_labels = !task.gives_vector;
  const int64_t count = rows.count() / (1 + task.extra_forwards);  // The rest are made of these.
  std::vector<int64_t> lengths;
  lengths.reserve(rows.sizes().size());
  int64_t tokens = 0;
  int64_t learned = 0;
  for (const RowSize row : std::span(rows.sizes()).first(count)) {
    lengths.push_back(row.tokens);
    tokens += row.tokens;
    learned += row.targets;
  }
  std::ranges::sort(lengths);
  const auto within = [&lengths](int64_t percent) {
    return with_commas(lengths[ceil_div(std::ssize(lengths) * percent, 100) - 1]);
  };
  return fmt::format("=== {}: {}, {}{}\n    Lengths: shortest {}, median {}, 95th percentile {}, longest {}\n", part,
                     counted(count, has_labels ? "row" : "text"), counted(tokens, "token"),
                     has_labels ? fmt::format(", {} learned", with_commas(learned)) : "", with_commas(lengths.front()),
                     within(50), within(95), within(100));
}

// Reads all that `train` would, which then finds it in the token cache.
// `warnings` become those of all rows.
void count_all(const Preparation& inputs, bool as_json, std::vector<std::string>& warnings) {
  const Job& job = inputs.prepared().job;
  const auto show = [as_json](const std::string& text) {
    as_json ? log_line(std::string(trim(text))) : print_result(text);
  };
  if (job.data.streamed_samples > 0) {
    show("=== With `streaming`, only these rows are read. `plan` counts those of the run.\n");
    return;
  }
  DataSettings lenient = job.data;
  lenient.max_dropped_rows = 1;
  try {
    Dataset all = load_dataset(lenient, job.embedding, inputs.tokenizer(), inputs.facts(), usable_cores());
    inputs.check_positions(all);
    warnings = all.warnings;
    std::vector<std::string> refusing = warnings;  // The others are not shown twice.
    std::erase_if(refusing, [](const std::string& warning) { return !contains(warning, kNeverTrainedOn); });
    const RowTally& tally = all.tally;
    const std::string text = fmt::format("=== Read: {}, {} cut, {} left out\n", counted(tally.read, "row"),
                                         with_commas(tally.cut), with_commas(tally.left_out())) +
                             totals_text("Training", all.train, job.data.traits()) +
                             totals_text("Evaluation", all.evaluation, job.data.traits());
    show(text);
    check_losses(tally, job.data, refusing);
  } catch (const UserError& error) {
    warnings.push_back(fmt::format("`train` would refuse this job. {}", error.what()));
  }
}

}  // namespace

int preview_command(Arguments arguments) {
  const Dialect dialect = take_dialect(arguments);
  const bool as_json = take_flag(arguments, "json");
  const int64_t count = take_number(arguments, "rows", 1, kMostRows, kDefaultRows);
  Job given = load_job(arguments, Purpose::kPreview, local_rank_count, dialect);
  if (given.data.datasets.empty()) given.data.datasets.swap(given.data.evaluation_datasets);  // It does not train.
  const Preparation inputs(std::move(given), Purpose::kPreview);
  const Job& job = inputs.prepared().job;
  const Tokenizer& tokenizer = inputs.tokenizer();
  Dataset dataset = preview_dataset(job.data, job.embedding, tokenizer, inputs.facts(), count);
  inputs.check_positions(dataset);
  const RowForm form = job.data.traits().rows;
  if (form == RowForm::kRelatedTexts) {
    for (int64_t example = 0; example < dataset.train_examples.count(dataset.train.count()); ++example) {
      print_result(as_json ? example_as_json_line(dataset, example) : example_as_text(dataset, example, tokenizer));
    }
  } else {
    for (int64_t row = 0; row < dataset.train.count(); ++row) {
      print_result(as_json ? as_json_line(dataset, row, form) : as_text(dataset, row, form, tokenizer));
    }
  }
  count_all(inputs, as_json, dataset.warnings);
  log_remarks({}, dataset.warnings);
  return kExitDone;
}

}  // namespace shardfit
