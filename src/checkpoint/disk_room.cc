#include "checkpoint/disk_room.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/fingerprint.h"

namespace shardfit {

Bytes DiskDemand::peak() const {
  if (saves == 0) return result;
  // A checkpoint is pruned only after its successor is saved, and the result is saved after the last pruning.
  const int64_t places = limit > 0 ? std::max<int64_t>(limit - held, 0) : saves;
  const int64_t counted = std::min(saves, gib(1 << 30).count / std::max<int64_t>(checkpoint.count, 1));  // No overflow.
  const Bytes while_saving = checkpoint * std::min(counted, places + 1);
  const Bytes at_the_end = checkpoint * std::min(counted, places) + result;
  return std::max(checkpoint, std::max(while_saving, at_the_end) - earlier_run);
}

Bytes carried_size(const PreparedJob& prepared) {
  constexpr int64_t kBlock = 4096;
  Bytes size;
  for (const SideFile& file : prepared.side_files) size += Bytes{round_up(file.content->size().count, kBlock)};
  for (const UnusedTensor& unused : prepared.unused)
    size += size_of(unused.entry.tensor.dtype) * unused.entry.tensor.elements;
  return size;
}

Bytes result_size(const PreparedJob& prepared) {
  int64_t elements = 0;
  const bool whole = prepared.tuning.adapters.empty();
  for (const TensorSpec& tensor : whole ? prepared.spec.all_tensors() : trained_tensors(prepared)) {
    elements += tensor.elements();
  }
  return size_of(prepared.job.compute) * elements + carried_size(prepared);
}

void check_room(const Path& dir, Bytes needed, std::string_view subject, std::string_view remedy) {
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(dir, unknown);
  // A file system over an object store may give no size at all.
  if (unknown || space.capacity == 0 || space.available >= static_cast<std::uintmax_t>(needed.count)) return;
  throw DoesNotFit(fmt::format("{}: {} will take {}, and this disk has {} free. Free some space, {}.", dir.string(),
                               subject, format_bytes(needed), format_bytes({static_cast<int64_t>(space.available)}),
                               remedy));
}

}  // namespace shardfit
