// The client of the companion: a Python process that reaches the libraries which only Python has.
//
// A service is a module of python/shardfit/_companion, and a call names one of its functions. The program carries those
// modules' text. _server.py there describes the protocol.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace shardfit {

// A call used more processor time than its service allows (limit_time() in _companion/__init__.py).
class OutOfTime : public UserError {
 public:
  using UserError::UserError;
};

// One process, which ends with this object, or with the program, however that ends. Keep the object no longer than the
// work takes: ranks are forked, and must not inherit it, and the plan leaves memory only for trackers, plots and
// the decoders of images.
//
// One thread at a time may use it. What the service prints goes to the program's stderr.
class Companion {
 public:
  explicit Companion(std::string service);  // Throws UserError if there is no Python to start.
  Companion(const Companion&) = delete;
  Companion& operator=(const Companion&) = delete;
  ~Companion();

  // Returns `function(**arguments)`; bytes come as a string. Throws UserError for the service's InputError and for a
  // missing package, and RunError for any other exception; the process then still serves. If it has ended, every call
  // throws.
  Json call(std::string_view function, const Json& arguments);

  // Ends the process, so that a call that is under way throws. Any thread may call this.
  void abandon() const;

 private:
  void send(std::string line);
  void receive_more();
  std::string receive();  // A line.
  std::string receive_bytes(std::size_t size);
  [[noreturn]] void report_end();

  std::string service_;
  Path python_;
  File socket_{-1, {}};
  File lifeline_{-1, {}};  // A pipe. The kernel kills the process when it closes, or is written to.
  std::string received_;   // And not yet taken.
  bool has_sources_ = false;
  pid_t process_ = 0;  // 0 once it has been waited for.
  int status_ = 0;     // Then, as waitpid() gave it.
};

}  // namespace shardfit
