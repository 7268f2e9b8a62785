// Where the members of a zip archive lie. Weights are read from the archive in place, which needs the offsets that zip
// libraries keep to themselves, and no decompression.
#pragma once

#include <map>
#include <string>

#include "base/files.h"

namespace shardfit {

constexpr Bytes kMaxZipDirectory = mib(32);

struct ZipMember {
  Bytes offset;  // Of its content, which lies inside the file.
  Bytes size;    // As stored.
  bool compressed = false;
};

// By name. Knows zip64. Throws UserError.
std::map<std::string, ZipMember> read_zip_directory(const File& file);

}  // namespace shardfit
