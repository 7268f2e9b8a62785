// A TensorBoard event file of scalars, under the Hugging Face Trainer's tags.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "report/growing_file.h"

namespace shardfit {

// Each event is written whole and at once, so TensorBoard follows a run.
class EventFile {
 public:
  // A new file in `folder`, which TensorBoard reads after those that are there. Throws RunError.
  explicit EventFile(const Path& folder);

  bool follows_others() const { return follows_others_; }

  // Tells TensorBoard to forget what the earlier files say of `step` and later ones. Call it once, before add().
  void start_at(int64_t step);

  // `record` is one of the Trainer's log_history. A null is written as NaN, which TensorBoard marks.
  void add(const nlohmann::json& record);

 private:
  void write_event(int64_t step, std::string_view payload);

  bool follows_others_;
  GrowingFile file_;
};

}  // namespace shardfit
