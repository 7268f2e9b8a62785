// Questions to the Hugging Face Hub about one repository. Every name in an answer is validated here.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "hub/http.h"

namespace shardfit {

struct Listing {
  std::string commit;
  std::set<std::string> files;  // For look-up only.
};

struct RemoteFile {
  std::string commit;
  std::string name;
  std::string checksum;  // See digest.h.
  Bytes size;
};

// Each call makes one attempt. It throws TransientError where another may succeed, and UserError where none will.
class HubClient {
 public:
  explicit HubClient(std::string id);  // Takes the endpoint, the token and the stall limit from the environment.

  const std::string& origin() const { return http_.origin(); }

  Listing list(const std::string& revision, std::optional<std::chrono::milliseconds> deadline);
  RemoteFile describe(const std::string& commit, const std::string& name);

  // Hands over consecutive pieces, each with its place in the file, none past the end. They start at `from`, or at 0
  // if the server cannot resume.
  void read(const RemoteFile& file, Bytes from, const std::function<void(Bytes, std::string_view)>& take);

 private:
  std::string file_path(const std::string& commit, const std::string& name) const;
  [[noreturn]] void refused(const HttpResponse& response, const std::string& subject) const;
  [[noreturn]] void nonsense(const std::string& problem) const;

  std::string id_;
  std::string token_;
  HttpClient http_;
};

// Calls `attempt` until it returns, with growing pauses. Gives up after `tries` TransientErrors in a row that did not
// raise `progress`, and rethrows the last.
void with_retries(int tries, const std::function<void()>& attempt, const std::function<Bytes()>& progress = {});

}  // namespace shardfit
