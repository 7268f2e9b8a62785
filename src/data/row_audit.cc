#include "data/row_audit.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/json_value.h"

namespace shardfit {
namespace {

constexpr std::size_t kCausesShown = 8;
constexpr std::size_t kPlacesShown = 3;

}  // namespace

RowAudit::RowAudit(const DataSource& source) : source_(source) {
  const Columns& columns = source.columns;
  watched_ = {{columns.prompt, "prompt", true},     {columns.query, "query", true},
              {columns.response, "response", true}, {columns.history, "history", true},
              {columns.messages, "messages", true}, {columns.system, "system", true},
              {columns.tools, "tools", true}};
  std::erase_if(watched_, [](const Watched& item) { return item.field.empty(); });

  const auto watch_unmapped = [this](const char* field, const char* column) {
    const auto covers = [&](const Watched& item) { return item.field == field || item.column == column; };
    if (std::ranges::none_of(watched_, covers)) watched_.push_back({field, column, false});
  };
  watch_unmapped("system", "system");
  watch_unmapped("tools", "tools");
  if (source.formatting == Formatting::kAlpaca) {
    watch_unmapped("input", "query");
    watch_unmapped("history", "history");
  }
  // Many Alpaca files have no "input" at all, and lose nothing by it.
  std::erase_if(watched_,
                [](const Watched& item) { return item.mapped && item.column == "query" && item.field == "input"; });
}

RowAudit::Fields RowAudit::fields_of(const Json& row) const {
  Fields fields;
  for (std::size_t i = 0; i < watched_.size(); ++i) {
    fields[i] = watched_[i].mapped ? row.contains(watched_[i].field) : !is_blank(member(row, watched_[i].field));
  }
  return fields;
}

void RowAudit::record(const Path& file, int64_t line, Fields fields, const std::string& fault) {
  ++rows_;
  seen_ |= fields;
  if (fault.empty()) {
    ++kept_;
    return;
  }
  auto entry = std::ranges::find(faults_, fault, &Fault::cause);
  if (entry == faults_.end()) {
    if (faults_.size() <= kCausesShown) faults_.push_back({faults_.size() < kCausesShown ? fault : "of other faults"});
    entry = faults_.end() - 1;
  }
  ++entry->count;
  if (entry->places.size() < kPlacesShown) entry->places.push_back(fmt::format("{}:{}", file.string(), line));
}

std::string RowAudit::Fault::describe() const {
  return fmt::format("{} left out because {} ({}{})", counted(count, "row"), cause, join(places),
                     count > std::ssize(places) ? ", ..." : "");
}

void RowAudit::conclude(bool read_all, std::vector<std::string>& warnings) const {
  const std::string& label = source_.label;
  if (rows_ == 0) {
    throw UserError(fmt::format("{}: {} has no rows. Add some, or check \"file_name\" and `max_samples`.", label,
                                source_.files.front().string()));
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
      warnings.push_back(fmt::format(
          R"({0}: the field "{1}" has values but is not read. To train on it, list every field in "columns", )"
          R"(with "{2}": "{1}" among them.)",
          label, item.field, item.column));
    }
  }
  if (kept_ == 0) {
    throw UserError(fmt::format(R"({}: no row can be used: {}. Correct that, or the entry's "columns" and "tags".)",
                                label, std::ranges::max(faults_, {}, &Fault::count).describe()));
  }
  for (const Fault& fault : faults_) warnings.push_back(fmt::format("{}: {}.", label, fault.describe()));
}

}  // namespace shardfit
