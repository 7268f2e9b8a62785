#include "report/growing_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace shardfit {

void GrowingFile::append(std::string_view bytes) {
  const bool was_waiting = !waiting_.empty();
  waiting_ += bytes;
  try {
    file_.write_at(written_, waiting_.data(), {std::ssize(waiting_)});
  } catch (const RunError& error) {
    if (!was_waiting) log_warning(fmt::format("{} The run goes on, and the log's entries wait.", error.what()));
    return;
  }
  written_ = size();
  waiting_.clear();
  if (was_waiting) waiting_.shrink_to_fit();
}

void GrowingFile::copy_to(const File& target, Bytes offset) const {
  constexpr Bytes kChunk{1 << 16};
  std::string chunk;
  for (Bytes done; done < written_; done += kChunk) {
    chunk.resize(std::min(kChunk, written_ - done).count);
    file_.read_at(done, chunk.data(), {std::ssize(chunk)});
    target.write_at(offset + done, chunk.data(), {std::ssize(chunk)});
  }
  target.write_at(offset + written_, waiting_.data(), {std::ssize(waiting_)});
}

}  // namespace shardfit
