// A data file as bytes of text. The companion unpacks one that is compressed, turns Parquet, Arrow and Excel into JSON
// Lines whose numbers are those of the rows, and fetches from hubs.
#pragma once

#include <optional>
#include <string>

#include "companion/companion.h"
#include "rows/file_layout.h"
#include "rows/location.h"

namespace shardfit {

// Starts Python only for a file that needs it, and keeps it for the next. One file is open at a time, and it must not
// outlive this object.
class FileOpener {
 public:
  // With `streams`, a file on Hugging Face is fetched only as far as it is read, and is not stored.
  FileOpener(const DataFiles& files, const HubAccess& access, bool streams)
      : files_(files), access_(access), streams_(streams) {}

  // Throws UserError, also from the file's `read`, or RunError if a download fails.
  OpenFile open(std::size_t index, const ExpectedContent& expected);

 private:
  Json call(std::string_view function, const Json& arguments);
  OpenFile decode(const Path& name, const std::string& path, Json repository, const ExpectedContent& expected);

  const DataFiles& files_;
  const HubAccess& access_;
  bool streams_;
  std::optional<Companion> python_;
};

}  // namespace shardfit
