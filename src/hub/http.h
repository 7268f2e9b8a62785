// HTTP requests to one server, over libcurl.
//
// Invariant: the token goes only to the endpoint's own scheme, host and port, wherever a redirect leads.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/units.h"

namespace shardfit {

// A failure that may pass: no connection, a stall, a busy server. The message is a cause, not a whole sentence.
class TransientError : public RunError {
 public:
  explicit TransientError(const std::string& cause, std::optional<std::chrono::seconds> retry_after = {})
      : RunError(cause), retry_after(retry_after) {}

  std::optional<std::chrono::seconds> retry_after;  // What the server asked for.
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // Names in lower case. An "x-" header of an earlier hop is kept.

  std::string header(const std::string& name) const;  // Empty if absent.
};

struct HttpRequest {
  std::string path;  // After the endpoint, percent-encoded.
  // Takes the body of a 2xx reply, piece by piece, and may throw. Without it, the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
  std::function<bool(const HttpResponse&)> is_enough;  // If set and true, this redirect is not followed.
  Bytes from;                                          // Asks for the bytes from here on.
  std::optional<std::chrono::milliseconds> deadline;   // For all hops together.
};

// Keeps its connections until it is destroyed.
class HttpClient {
 public:
  // A request fails when no byte arrives for `stall`. Throws UserError for an endpoint that is no http(s) address.
  HttpClient(std::string endpoint, std::string token, std::chrono::seconds stall);

  const std::string& origin() const { return origin_; }  // For messages: it holds no password.

  // Follows redirects. Throws TransientError, also for status 408, 429 and 5xx; UserError for a certificate that cannot
  // be verified or a redirect that must not be followed.
  HttpResponse send(const HttpRequest& request);

 private:
  using Clock = std::chrono::steady_clock;

  // Returns where the reply redirects to, or "".
  std::string send_once(const std::string& url, const HttpRequest& request, Clock::time_point start,
                        HttpResponse& response);

  std::string endpoint_;
  std::string origin_;
  std::string token_;
  std::chrono::seconds stall_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

std::string percent_encoded(std::string_view text, bool keep_slashes);

}  // namespace shardfit
