// The checksums by which the Hub names a file's content.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/units.h"

struct evp_md_ctx_st;

namespace shardfit {

bool is_sha1(std::string_view text);    // 40 lower-case hex digits: a commit, or a file that git itself stores.
bool is_sha256(std::string_view text);  // 64 of them: a large file.

class BlobDigest {
 public:
  // Computes the kind of checksum that `expected` is. git's covers the size too.
  BlobDigest(std::string_view expected, Bytes size);

  void add(std::string_view bytes);
  std::string finish();  // In hex. Only once.

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace shardfit
