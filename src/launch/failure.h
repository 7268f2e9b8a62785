// The failures that matter to a launcher, or to the other ranks.
#pragma once

#include <string>

#include "base/error.h"

namespace shardfit {

// A failure that a restart would only meet again, such as a loss that is not finite. Status 1.
class FinalError : public RunError {
 public:
  using RunError::RunError;
};

// Why a run ends, in a form that can be sent to another process.
struct Verdict {
  std::string message;
  ExitStatus status = kExitFailed;
  bool final = false;  // A restart cannot help.
};

// How the run ends for all ranks, as one of them has learned it. Of those on a node, one `speaks`.
class SharedFailure : public RunError {
 public:
  SharedFailure(const Verdict& verdict, bool speaks)
      : RunError(verdict.message), status(verdict.status), final(verdict.final), speaks(speaks) {}

  ExitStatus status;
  bool final;
  bool speaks;
};

inline Verdict verdict_of(const std::exception& error) {
  if (const auto* shared = dynamic_cast<const SharedFailure*>(&error)) {
    return {error.what(), shared->status, shared->final};
  }
  const ExitStatus status = exit_status(error);
  return {error.what(), status, status != kExitFailed || dynamic_cast<const FinalError*>(&error) != nullptr};
}

}  // namespace shardfit
