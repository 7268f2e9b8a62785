// One record of CSV, TSV or their relatives.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

struct TableStyle {
  char separator = ',';  // '\n' for a table of one column.
  bool padded = false;   // A space follows each separator.
};

struct TableRecord {
  std::vector<std::string> cells;
  std::size_t size = 0;      // Bytes taken, with the line end.
  bool stray_quote = false;  // A cell opens with a quote but is not a quoted cell. It was read as it stands.

  bool blank() const;
};

// The record that `text` starts with. Empty if it may go on beyond `text`, or, where `text` is `complete`, if a quote
// is never closed.
std::optional<TableRecord> cut_record(std::string_view text, bool complete, TableStyle style);

}  // namespace shardfit
