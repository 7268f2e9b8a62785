#include "hub/digest.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <array>

#include "base/error.h"

namespace shardfit {
namespace {

bool is_hex(std::string_view text) { return text.find_first_not_of("0123456789abcdef") == std::string_view::npos; }

void check_openssl(int status) {
  if (status != 1) throw RunError("OpenSSL cannot compute a checksum. Check that its policy allows SHA-1 and SHA-256.");
}

}  // namespace

bool is_sha1(std::string_view text) { return text.size() == 40 && is_hex(text); }
bool is_sha256(std::string_view text) { return text.size() == 64 && is_hex(text); }

BlobDigest::BlobDigest(std::string_view expected, Bytes size) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  SHARDFIT_ASSERT(context_ != nullptr);
  check_openssl(EVP_DigestInit_ex(context_.get(), is_sha1(expected) ? EVP_sha1() : EVP_sha256(), nullptr));
  if (is_sha1(expected)) add(fmt::format("blob {}{}", size.count, '\0'));
}

void BlobDigest::add(std::string_view bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string BlobDigest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
  unsigned size = 0;
  check_openssl(EVP_DigestFinal_ex(context_.get(), bytes.data(), &size));
  std::string hex;
  for (unsigned i = 0; i < size; ++i) hex += fmt::format("{:02x}", bytes[i]);
  return hex;
}

}  // namespace shardfit
