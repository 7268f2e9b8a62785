// Streams a data set's rows through a converter on several threads, and hands them on in file order.
#pragma once

#include <functional>

#include "dataset/row_audit.h"
#include "dataset/row_converter.h"

namespace shardfit {

class Workers;

// What tokenising a job's rows takes.
struct Encoding {
  const RowEncoder& encoder;
  const Tokenizer& tokenizer;
  int64_t vocabulary;
  int64_t cutoff;
};

struct Scan {
  RowConverter converter;
  const Encoding* encoding = nullptr;      // Null: rows are only checked.
  std::function<bool(int64_t)> is_needed;  // Whether to tokenise that row of the data set. Empty: all.
  std::function<bool(const Path&, int64_t line, const ConvertedRow&)> take;  // Returns whether to go on.
  bool streams = false;  // It may well stop early, so a file on a hub is not downloaded whole.
};

// Throws UserError for the first error in the file that `take` gets as far as, and if no row can be used.
void scan_rows(const DataSource& source, const Scan& scan, Workers& workers, Remarks& remarks);

}  // namespace shardfit
