#include "dataset/row_audit.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "rows/json_value.h"
#include "rows/media_files.h"
#include "rows/row_fields.h"
#include "rows/token_row.h"

namespace shardfit {
namespace {

constexpr std::size_t kCausesShown = 8;
constexpr std::size_t kPlacesShown = 5;

// Whether `value` has something that `prompt` does not.
bool adds_to(const Json& prompt, const Json& value) {
  if (!value.is_string()) return !is_blank(value);
  const std::string_view text = trim(value.get_ref<const std::string&>());
  return !text.empty() && !(prompt.is_string() && contains(prompt.get_ref<const std::string&>(), text));
}

}  // namespace

RowAudit::RowAudit(const DataSource& source) : source_(source) {
  if (source.formatting == Formatting::kDetected) return;
  const Columns& columns = source.columns;
  watched_ = {{columns.prompt, "prompt", true},     {columns.query, "query", true},
              {columns.response, "response", true}, {columns.history, "history", true},
              {columns.messages, "messages", true}, {columns.system, "system", true},
              {columns.tools, "tools", true}};
  std::erase_if(watched_, [](const Watched& item) { return item.field.empty(); });

  const bool wants_no_query = columns.query.empty() && source.unchecked_columns.contains("query");
  if (source.formatting == Formatting::kAlpaca && !wants_no_query) {
    for (const char* field : {"input", "context"}) {
      const auto reads_it = [&](const Watched& item) { return same_name(item.field, field); };
      if (std::ranges::none_of(watched_, reads_it)) watched_.push_back({field, "query", false});
    }
  }
  // Many Alpaca files have no "input" at all, and lose nothing by it.
  std::erase_if(watched_, [&](const Watched& item) {
    const bool optional = source.unchecked_columns.contains(item.column) ||
                          (source.formatting == Formatting::kOpenAi && item.column != "messages");
    return item.mapped && (optional || (item.column == "query" && item.field == "input"));
  });
}

RowAudit::Fields RowAudit::fields_of(const Json& row) const {
  Fields fields;
  const bool needs_none = holds_tokens(row, source_);
  for (std::size_t i = 0; i < watched_.size(); ++i) {
    const std::string& name = watched_[i].field;
    fields[i] = watched_[i].mapped ? needs_none || find_field(row, name) != nullptr
                                   : adds_to(field(row, source_.columns.prompt), field(row, name));
  }
  return fields;
}

RowAudit::Tally& RowAudit::tally_of(std::vector<Tally>& tallies, const std::string& cause, const char* the_rest) {
  const auto found = std::ranges::find(tallies, cause, &Tally::cause);
  if (found != tallies.end()) return *found;
  const auto stops_job = [](const std::string& text) { return text.ends_with(kNeverTrainedOn); };
  if (stops_job(cause) && std::ranges::none_of(tallies, stops_job, &Tally::cause)) {  // It is never among the rest.
    return *tallies.insert(tallies.begin(), Tally{cause});
  }
  if (tallies.empty() || tallies.back().cause != the_rest) {
    tallies.push_back({tallies.size() < kCausesShown ? cause : the_rest});
  }
  return tallies.back();
}

void RowAudit::record(const Path& file, int64_t line, Fields fields, const ConvertedRow& row) {
  ++rows_;
  seen_ |= fields;
  if (!row.fault.empty()) return tally_of(faults_, row.fault, "of other faults").add(file, line);
  ++kept_;
  for (const std::string& remark : row.remarks) {
    tally_of(remarks_, remark, "something else is not used as it is written").add(file, line);
  }
  if (std::ranges::any_of(row.pieces, &EncodedRow::cut)) cut_.add(file, line);
}

void RowAudit::Tally::add(const Path& file, int64_t line) {
  ++count;
  if (places.size() < kPlacesShown) places.push_back(fmt::format("{}:{}", file.string(), line));
}

std::string RowAudit::Tally::where() const {
  return fmt::format("({}{})", join(places), count > std::ssize(places) ? ", ..." : "");
}

std::string RowAudit::describe_cut_rows(std::string_view how) const {
  return fmt::format("{}: {} {} {}.", source_.label, counted(cut_.count, "row"), how, cut_.where());
}

std::string RowAudit::remedy() const {
  if (source_.formatting != Formatting::kDetected) return R"(the entry's "columns" and "tags")";
  return source_.rules.how_to_name_fields;
}

void RowAudit::conclude(bool read_all, std::vector<std::string>& warnings) const {
  const std::string& label = source_.label;
  const auto left_out = [](const Tally& fault) {
    return fmt::format("{}{}{} {}", counted(fault.count, "row"), kLeftOutBecause, fault.cause, fault.where());
  };
  if (rows_ == 0) {
    const std::string file = source_.data.files.front().string();
    throw UserError(
        fmt::format("{}: {} has no rows. Add some, or check the path.", label, file == label ? "it" : file));
  }
  for (std::size_t i = 0; i < watched_.size(); ++i) {
    const Watched& item = watched_[i];
    if (item.mapped && !seen_[i]) {
      std::string message = fmt::format(
          R"({}: no row{} has the field {}. Check "formatting", and that "{}" in "columns" names the right field.)",
          label, read_all ? "" : fmt::format(" of the first {}", with_commas(rows_)), in_quotes(item.field),
          item.column);
      if (read_all || kept_ == 0) throw UserError(message);
      warnings.push_back(std::move(message));
    } else if (!item.mapped && seen_[i]) {
      std::string message = fmt::format(
          R"({0}: the field "{1}" has values but is not read. To train on it, list every field in "columns", )"
          R"(with "{2}": "{1}" among them.)",
          label, item.field, item.column);
      const Columns& columns = source_.columns;
      const bool names_query = !columns.query.empty() && !source_.unchecked_columns.contains("query");
      if (!names_query && !columns.response.empty()) {  // The answers would be learned without what they are about.
        throw UserError(message + R"( To go without it, set "query" to another field, or to null.)");
      }
      warnings.push_back(std::move(message));
    }
  }
  if (kept_ == 0) {
    throw UserError(fmt::format("{}: no row can be used: {}. Correct that, or {}.", label,
                                left_out(std::ranges::max(faults_, {}, &Tally::count)), remedy()));
  }
  for (const Tally& fault : faults_) warnings.push_back(fmt::format("{}: {}.", label, left_out(fault)));
  for (const Tally& remark : remarks_) {
    warnings.push_back(
        fmt::format("{}: in {} {} {}.", label, counted(remark.count, "row"), remark.cause, remark.where()));
  }
}

}  // namespace shardfit
