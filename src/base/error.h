// The ways in which shardfit fails. Each exception maps to one exit status.
#pragma once

#include <stdexcept>

namespace shardfit {

enum ExitStatus : int { kExitDone = 0, kExitFailed = 1, kExitBadInput = 2, kExitDoesNotFit = 3 };

// Bad input. The message names the file, the place and the remedy.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The input was good, but the work failed: a full disk, a lost connection, a diverged run.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Another rank cannot be reached. That is seldom the cause, so whoever catches this first waits to hear of one.
class LostTouch : public RunError {
 public:
  using RunError::RunError;
};

// The job needs more memory or disk than there is.
class DoesNotFit : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

ExitStatus exit_status(const std::exception& error);

// Throws std::logic_error.
[[noreturn]] void invariant_broken(const char* condition, const char* file, int line);

}  // namespace shardfit

// For our own invariants, never for input. Checked in every build type.
#define SHARDFIT_ASSERT(condition) \
  (static_cast<bool>(condition) ? void() : ::shardfit::invariant_broken(#condition, __FILE__, __LINE__))
