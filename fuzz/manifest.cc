// The input is a checkpoint's manifest. It is parsed whatever its checksum says, since chance would never get past
// that.
#include "checkpoint/manifest.h"

#include "fuzz.h"

namespace shardfit {
namespace {

void read(std::string_view input) {
  fuzz::accept_or_refuse([&] { check_manifest_checksum(input, kManifestFile); });
  const Manifest manifest = parse_manifest(input, kManifestFile);
  for (const CheckedFile& file : manifest.files) {
    SHARDFIT_ASSERT(file.size.count >= 0);
    SHARDFIT_ASSERT((Path("/checkpoint") / file.name).lexically_normal().string().starts_with("/checkpoint/"));
  }

  // What was accepted can be written, and read again as the same.
  const std::string text = manifest_text(manifest);
  try {
    check_manifest_checksum(text, kManifestFile);
    SHARDFIT_ASSERT(manifest_text(parse_manifest(text, kManifestFile)) == text);
  } catch (const UserError& error) {
    throw std::logic_error(error.what());
  }
}

}  // namespace
}  // namespace shardfit

int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  return shardfit::fuzz::accept_or_refuse([&] { shardfit::read(shardfit::fuzz::as_text(data, size)); });
}
