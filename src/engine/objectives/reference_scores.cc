#include "objectives/reference_scores.h"

#include <cmath>

#include "checkpoint/fingerprint.h"
#include "dataset/checksum.h"

namespace shardfit {

// The resume check has compared the job's own model with the checkpoint's, so what is left is another reference, or
// another quantisation of it.
ReferenceScores::ReferenceScores(const PreparedJob& prepared)
    : data_(prepared.dataset), sums_(data_.train.count() + data_.evaluation.count(), {NAN, NAN}) {
  const std::string names = name_of(prepared.job.tuning.base_format) + reference_checksum(prepared);
  const Fingerprint fingerprint = fingerprint_of(prepared);
  key_ = checksum_of(fingerprint.train.checksum + fingerprint.evaluation.checksum + names) + '\n';
}

void ReferenceScores::read(const Path& checkpoint) {
  if (!is_file(checkpoint / kFile)) return;
  const File file = File::open_for_reading(checkpoint / kFile);
  const Bytes header{std::ssize(key_)};
  const Bytes body = Bytes{sizeof(AnswerSums)} * std::ssize(sums_);
  if (file.size() != header + body) return;
  std::string key(key_.size(), ' ');
  file.read_at({0}, key.data(), header);
  if (key == key_) file.read_at(header, sums_.data(), body);
}

void ReferenceScores::write(const Path& checkpoint) const {
  const File file = File::create(checkpoint / kFile);
  file.write_at({0}, key_.data(), {std::ssize(key_)});
  file.write_at({std::ssize(key_)}, sums_.data(), Bytes{sizeof(AnswerSums)} * std::ssize(sums_));
  file.sync();
}

}  // namespace shardfit
