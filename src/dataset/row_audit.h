// Keeps account of one data set as it is read: the rows left out or cut, and fields that do not agree with its columns.
#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "base/json.h"
#include "dataset/row_converter.h"

namespace shardfit {

struct Remarks {
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

class RowAudit {
 public:
  using Fields = std::bitset<16>;  // Which of the watched fields a row has.

  explicit RowAudit(const DataSource& source);  // `source` must outlive this.

  Fields fields_of(const Json& row) const;  // May be called from any thread.

  // Each row, in file order.
  void record(const Path& file, int64_t line, Fields fields, const ConvertedRow& row);

  int64_t rows() const { return rows_; }
  bool has_cut_rows() const { return cut_.count > 0; }
  std::string describe_cut_rows(std::string_view how) const;

  // Throws UserError if no row is kept, or if all were read and none has one of the columns.
  void conclude(bool read_all, std::vector<std::string>& warnings) const;

 private:
  struct Watched {
    std::string field;
    std::string column;  // Its key in "columns".
    bool mapped;         // If not, the name suggests that the field was meant to be read.
  };
  struct Tally {
    std::string cause;
    int64_t count = 0;
    std::vector<std::string> places;  // The first few.

    void add(const Path& file, int64_t line);
    std::string where() const;
  };

  static Tally& tally_of(std::vector<Tally>& tallies, const std::string& cause, const char* the_rest);
  std::string remedy() const;

  const DataSource& source_;
  std::vector<Watched> watched_;
  Fields seen_;
  std::vector<Tally> faults_;
  std::vector<Tally> remarks_;
  Tally cut_;
  int64_t rows_ = 0;
  int64_t kept_ = 0;
};

}  // namespace shardfit
