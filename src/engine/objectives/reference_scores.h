// The reference model's summed log-probability of each answer. With dropout off these are constants, so they are
// worked out once and kept with the checkpoints, and no second model is ever held. Every rank has all of them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "launch/engine.h"

namespace shardfit {

using AnswerSums = std::array<double, 2>;  // Of a row's first sequence and of its second, if it has one.

class ReferenceScores {
 public:
  static constexpr const char* kFile = "shardfit/reference.bin";  // Within a checkpoint.

  explicit ReferenceScores(const PreparedJob& prepared);  // None is known. `prepared` outlives the object.

  // `rows` are the job's training or evaluation rows. NaN while it is not known.
  AnswerSums& of(const TokenRows& rows, int64_t row) {
    return sums_[(&rows == &data_.train ? 0 : data_.train.count()) + row];
  }

  // Takes the checkpoint's, if it has them for the same rows and the same reference.
  void read(const Path& checkpoint);
  void write(const Path& checkpoint) const;  // Throws RunError.

 private:
  const Dataset& data_;
  std::string key_;  // The file's first line.
  std::vector<AnswerSums> sums_;
};

}  // namespace shardfit
