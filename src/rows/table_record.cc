#include "rows/table_record.h"

#include <algorithm>

#include "base/text.h"

namespace shardfit {
namespace {

// Fills `cell` from the quote at `at`, and returns the place after the closing quote, or std::string_view::npos.
std::size_t read_quoted(std::string_view text, std::size_t at, std::string& cell) {
  while (true) {
    const std::size_t quote = text.find('"', at + 1);
    if (quote == std::string_view::npos) return std::string_view::npos;
    cell.append(text.substr(at + 1, quote - at - 1));
    at = quote + 1;
    if (at == text.size() || text[at] != '"') return at;
    cell += '"';
  }
}

}  // namespace

bool TableRecord::blank() const {
  return std::ranges::all_of(cells, [](const std::string& cell) { return trim(cell).empty(); });
}

std::optional<TableRecord> cut_record(std::string_view text, bool complete, TableStyle style) {
  const auto ends_cell = [&](std::size_t at) {
    return at == text.size() || text[at] == style.separator || text[at] == '\n';
  };
  TableRecord record;
  for (std::size_t at = 0;; ++at) {
    if (style.padded && at > 0 && at < text.size() && text[at] == ' ') ++at;
    std::string& cell = record.cells.emplace_back();
    bool quoted = at < text.size() && text[at] == '"';
    if (quoted) {
      std::size_t end = read_quoted(text, at, cell);
      if (end == std::string_view::npos && !(complete && style.separator == '\t')) return std::nullopt;
      if (end != std::string_view::npos) end = std::min(text.find_first_not_of(' ', end), text.size());
      quoted = end != std::string_view::npos && ends_cell(end);
      record.stray_quote |= !quoted;
      if (quoted) at = end;
    }
    if (!quoted) {
      const std::size_t begin = at;
      while (!ends_cell(at)) ++at;
      cell = text.substr(begin, at - begin);
    }
    if (at == text.size() && !complete) return std::nullopt;
    if (at == text.size() || text[at] == '\n') {
      record.size = std::min(at + 1, text.size());
      return record;
    }
  }
}

}  // namespace shardfit
