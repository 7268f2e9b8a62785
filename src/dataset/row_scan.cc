#include "dataset/row_scan.h"

#include <fmt/core.h>

#include <algorithm>
#include <exception>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "dataset/workers.h"
#include "rows/detected_rows.h"
#include "rows/file_opener.h"
#include "rows/row_fields.h"
#include "rows/row_reader.h"
#include "rows/swift_registry.h"
#include "rows/token_row.h"

namespace shardfit {
namespace {

// A batch is read by one thread and worked on by all. It ends at whichever limit comes first. The first ones are small,
// for those who want only a few rows.
constexpr int64_t kFirstBatchRows = 16;
constexpr int64_t kBatchRows = 4096;
constexpr Bytes kBatchSize = mib(4);

struct Work {
  RawRow raw;
  RowAudit::Fields fields;
  ConvertedRow converted;
  std::exception_ptr error;  // Raised in file order, so that the first one in the file is reported.
};

// Empty at the end of the file.
std::vector<Work> read_batch(RowReader& reader, int64_t most) {
  std::vector<Work> batch;
  try {
    for (Bytes size; std::ssize(batch) < most && size < kBatchSize;) {
      std::optional<RawRow> row = reader.next();
      if (!row) break;
      size += row->size();
      batch.push_back({.raw = std::move(*row)});
    }
  } catch (const UserError&) {
    batch.push_back({.error = std::current_exception()});
  }
  return batch;
}

ExpectedContent expected_in(const DataSource& source, const Path& file, const RowConverter& converter) {
  const DataSettings& settings = converter.settings;
  const bool is_text = settings.rules.texts_are_answers && text_extension(file) == ".txt";
  const bool to_embed = converter.use == RowUse::kLoneText;
  ExpectedContent expected{.fields = detected_field_names(),
                           .plain_text = settings.traits().rows == RowForm::kText || to_embed || is_text,
                           .by_position = to_embed};
  if (source.formatting != Formatting::kDetected) {
    const Columns& columns = source.columns;
    for (const std::string& name : {columns.tools, columns.system, columns.history, columns.query, columns.messages,
                                    columns.response, columns.prompt}) {
      if (!name.empty()) expected.fields.insert(expected.fields.begin(), name);
    }
  }
  for (const std::string& name : {source.verdicts.chosen, source.verdicts.rejected, source.verdicts.rating}) {
    if (!name.empty()) expected.fields.push_back(name);
  }
  if (settings.traits().rows == RowForm::kPair) expected.fields.insert(expected.fields.end(), {"chosen", "rejected"});
  for (const auto& [old_name, new_name] : settings.renamed_columns) expected.fields.push_back(old_name);
  for (const auto& [old_name, new_name] : source.renamed_columns) expected.fields.push_back(old_name);
  return expected;
}

// A data set may come with the tokens of whichever model its maker used.
void check_own_tokens(const Json& row, ConvertedRow& converted, const Tokenizer& tokenizer) {
  const auto decoded = [&] {
    std::string text;
    for (const EncodedRow& piece : converted.pieces) text += tokenizer.decode(piece.ids);
    return text;
  };
  const bool is_whole = !converted.pieces.empty() && std::ranges::none_of(converted.pieces, &EncodedRow::cut);
  if (!is_whole || !contradicts_text(row, decoded)) return;
  converted = {};
  throw BadRow(R"(its "input_ids" are not its text in this model's tokens; remove that field to train on the text)");
}

void check_ids(const ConvertedRow& row, const Encoding& encoding) {
  for (const EncodedRow& piece : row.pieces) {
    int32_t id = 0;
    for (const auto* list : {&piece.ids, &piece.labels})
      id = list->empty() ? id : std::max(id, std::ranges::max(*list));
    if (id < encoding.vocabulary) continue;
    throw UserError(
        fmt::format("this row has the token {} (id {}), but the model has embeddings for only {} ids. Remove it from "
                    "the row, or use the tokenizer that belongs to the model.",
                    in_quotes(id < encoding.tokenizer.size() ? encoding.tokenizer.decode({&id, 1}) : "?"), id,
                    encoding.vocabulary));
  }
}

class SourceScan {
 public:
  SourceScan(const DataSource& source, const Scan& scan, Workers& workers, Remarks& remarks)
      : source_(source),
        scan_(scan),
        settings_(scan.converter.settings),
        workers_(workers),
        remarks_(remarks),
        audit_(source),
        opener_(source.data, settings_.hub, scan.streams) {}

  void run() {
    bool read_all = true;
    for (std::size_t file = 0; read_all && file < source_.data.files.size(); ++file) read_all = read_file(file);
    if (audit_.has_cut_rows()) {
      const std::string how = fmt::format("cut to `{}` {}", settings_.rules.cutoff_key, scan_.encoding->cutoff);
      (all_are_needed() ? remarks_.warnings : remarks_.notes).push_back(audit_.describe_cut_rows(how));
    }
    audit_.conclude(read_all, remarks_.warnings);
  }

 private:
  bool all_are_needed() const { return scan_.converter.use == RowUse::kLoneText; }

  // Samples are drawn from all rows, and `max_samples` then applies to those.
  bool has_enough() const {
    return audit_.rows() >= source_.data.most_rows ||
           (!source_.samples && settings_.max_samples && audit_.rows() >= *settings_.max_samples);
  }

  // Whether to go on to the next.
  bool read_file(std::size_t index) {
    if (has_enough()) return false;
    const Path& file = source_.data.files[index];
    const ExpectedContent expected = expected_in(source_, file, scan_.converter);
    RowReader reader(opener_.open(index, expected), expected);
    while (skipped_ < source_.data.first_row && reader.next()) ++skipped_;
    if (const std::string& title = reader.layout().title; !title.empty()) {
      remarks_.warnings.push_back(fmt::format("{}: the lines above the rows are taken for a title, and skipped: {}.",
                                              file.string(), in_quotes(title)));
    }
    for (int64_t most = kFirstBatchRows;; most = std::min(2 * most, kBatchRows)) {
      std::vector<Work> batch = read_batch(reader, most);
      if (batch.empty()) break;
      workers_.for_each(batch.size(), [&](std::size_t i) { convert(batch[i], audit_.rows() + i, reader, file); });
      for (const Work& work : batch) {
        if (!hand_on(work, file)) return false;
      }
    }
    return true;
  }

  void convert(Work& work, int64_t index, const RowReader& reader, const Path& file) const {
    if (work.error) return;
    try {
      if (work.raw.may_be_several && !work.raw.follows_quotes) {
        throw UserError(fmt::format(
            "{}:{}: a quote here joins lines that each look like a row, and no cell above is quoted. If they are rows, "
            "put the cell in quotes and double those inside it. If they are one cell, put the header's names in quotes "
            "too, or save the rows as JSON Lines.",
            file.string(), work.raw.line));
      }
      Json row = reader.parse(work.raw);
      rename_fields(row, settings_.renamed_columns);
      rename_fields(row, source_.renamed_columns);
      work.fields = audit_.fields_of(row);
      const bool encode = scan_.encoding != nullptr && (!scan_.is_needed || scan_.is_needed(index));
      try {
        if (source_.introduces_model) introduce_model(row, settings_);
        work.converted = scan_.converter.convert(row, source_, encode ? &scan_.encoding->encoder : nullptr, file);
        if (encode) check_ids(work.converted, *scan_.encoding);
      } catch (const UserError& error) {
        throw UserError(fmt::format("{}:{}: {}", file.string(), work.raw.line, error.what()));
      }
      if (encode && holds_tokens(row, source_)) check_own_tokens(row, work.converted, scan_.encoding->tokenizer);
      if (work.raw.may_be_several) {
        work.converted.remarks.emplace_back(
            "a quoted cell spans lines that each look like a row; if they are rows, remove or double the opening "
            "quote");
      }
    } catch (const BadRow& bad) {
      work.converted.fault = bad.what();
    } catch (...) {
      work.error = std::current_exception();
    }
  }

  bool hand_on(const Work& work, const Path& file) {
    if (work.error) std::rethrow_exception(work.error);
    const ConvertedRow& row = work.converted;
    if (!row.fault.empty() && (settings_.strict || all_are_needed())) {
      throw UserError(fmt::format("{}:{}: this row cannot be used, because {}. Correct it, or {}.", file.string(),
                                  work.raw.line, row.fault,
                                  all_are_needed() ? "remove it" : "turn `strict` off to leave such rows out"));
    }
    audit_.record(file, work.raw.line, work.fields, row);
    return scan_.take(file, work.raw.line, row) && !has_enough();
  }

  const DataSource& source_;
  const Scan& scan_;
  const DataSettings& settings_;
  Workers& workers_;
  Remarks& remarks_;
  RowAudit audit_;
  FileOpener opener_;
  int64_t skipped_ = 0;
};

}  // namespace

void scan_rows(const DataSource& source, const Scan& scan, Workers& workers, Remarks& remarks) {
  SourceScan(source, scan, workers, remarks).run();
}

}  // namespace shardfit
