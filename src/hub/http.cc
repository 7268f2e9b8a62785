#include "hub/http.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "base/text.h"

namespace shardfit {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using std::chrono::steady_clock;

constexpr int kMaxRedirects = 10;
constexpr std::size_t kMaxHeaders = 500;
constexpr std::size_t kMaxUnwantedBody = 1 << 20;
constexpr long kReceiveBuffer = 512 << 10;

// "https://host", with the port unless it is the usual one. Empty if `url` is not http(s).
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
    std::string value = text == nullptr ? "" : lower(text);
    curl_free(text);
    return value;
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  const std::string port = part(CURLUPART_PORT);
  if (scheme != "http" && scheme != "https") return "";
  return fmt::format("{}://{}{}{}", scheme, part(CURLUPART_HOST), port.empty() ? "" : ":", port);
}

// libcurl reads none of these itself. The first two are in the order of Python's requests.
const char* ca_bundle_variable() {
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (environment(name)) return name;
  }
  return nullptr;
}

// What libcurl's callbacks share during one hop.
struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  HttpResponse& response;
  seconds stall;
  steady_clock::time_point last_byte = steady_clock::now();
  std::size_t unwanted = 0;    // Bytes of an error page or a redirect.
  std::exception_ptr failure;  // An exception must not pass through libcurl.

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      std::erase_if(response.headers, [](const auto& header) { return !header.first.starts_with("x-"); });
      long status = 0;
      curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
      response.status = static_cast<int>(status);
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      if (response.headers.size() >= kMaxHeaders) throw TransientError("the reply has too many headers");
      response.headers.emplace(lower(line.substr(0, colon)), trim(line.substr(colon + 1)));
    }
  }

  void take_body(std::string_view bytes) {
    if (response.status / 100 == 2 && request.receive) {
      request.receive(response, bytes);
      return;
    }
    unwanted += bytes.size();
    if (unwanted > kMaxUnwantedBody) {
      throw TransientError(fmt::format("the server answered {} with an overlong page", response.status));
    }
  }
};

template <void (Transfer::*Take)(std::string_view)>
std::size_t on_bytes(char* bytes, std::size_t size, std::size_t count, void* state) {
  Transfer& transfer = *static_cast<Transfer*>(state);
  try {
    (transfer.*Take)({bytes, size * count});
  } catch (...) {
    transfer.failure = std::current_exception();
    return 0;
  }
  transfer.last_byte = steady_clock::now();
  return size * count;
}

// Called at least once a second. A result other than 0 ends the transfer.
int on_tick(void* state, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_put*/, curl_off_t /*put*/) {
  const Transfer& transfer = *static_cast<Transfer*>(state);
  return steady_clock::now() - transfer.last_byte >= transfer.stall ? 1 : 0;
}

[[noreturn]] void throw_failure(CURLcode code, const char* detail, const std::string& origin, seconds stall) {
  if (code == CURLE_ABORTED_BY_CALLBACK) {
    throw TransientError("nothing arrived for " + counted(stall.count(), "second"));
  }
  const std::string cause = *detail != '\0' ? detail : curl_easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    const char* variable = ca_bundle_variable();
    throw UserError(
        fmt::format("{}: its certificate cannot be verified: {}. Set {} to a file with the certificate of "
                    "the authority that signed it.",
                    origin, cause, variable != nullptr ? variable : "SSL_CERT_FILE"));
  }
  throw TransientError(cause);
}

void throw_if_busy(const HttpResponse& response) {
  if (response.status != 408 && response.status != 429 && response.status < 500) return;
  std::optional<seconds> wait;
  if (const auto asked = parse_integer(response.header("retry-after")); asked && *asked >= 0) wait = seconds(*asked);
  throw TransientError(fmt::format("the server answered {}", response.status), wait);
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient(std::string endpoint, std::string token, seconds stall)
    : endpoint_(std::move(endpoint)),
      origin_(origin_of(endpoint_)),
      token_(std::move(token)),
      stall_(stall),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (curl_ == nullptr) throw RunError("libcurl cannot start. Check its installation.");
  if (origin_.empty()) {
    throw UserError("HF_ENDPOINT is not a web address. Give one such as https://huggingface.co, or unset it.");
  }
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  const Clock::time_point start = Clock::now();
  HttpResponse response;
  std::string url = endpoint_ + request.path;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    std::string next = send_once(url, request, start, response);
    throw_if_busy(response);
    if (next.empty() || (request.is_enough && request.is_enough(response))) return response;
    const std::string target = origin_of(next);
    if (target.empty() || (origin_of(url).starts_with("https:") && !target.starts_with("https:"))) {
      throw UserError(fmt::format("{}: it redirects to {}, which is not a secure web address. Check HF_ENDPOINT.",
                                  origin_, in_quotes(next.substr(0, next.find('?')))));
    }
    url = std::move(next);
  }
  throw UserError(fmt::format("{}: it redirects more than {} times. Check HF_ENDPOINT.", origin_, kMaxRedirects));
}

std::string HttpClient::send_once(const std::string& url, const HttpRequest& request, Clock::time_point start,
                                  HttpResponse& response) {
  CURL* curl = curl_.get();
  const std::string origin = origin_of(url);
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  SHARDFIT_ASSERT(headers != nullptr);
  if (!token_.empty() && origin == origin_) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + token_).c_str());
  }
  if (request.from > Bytes{}) {
    curl_slist_append(headers.get(), fmt::format("Range: bytes={}-", request.from.count).c_str());
  }

  Transfer transfer{.curl = curl, .request = request, .response = response, .stall = stall_};
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardfit");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBuffer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_bytes<&Transfer::take_header>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes<&Transfer::take_body>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (request.deadline) {
    const auto left = std::chrono::duration_cast<milliseconds>(start + *request.deadline - Clock::now());
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, std::max<long>(left.count(), 1));
  }
  if (const char* variable = ca_bundle_variable()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, environment(variable).value_or("").c_str());
  }
  if (const auto folder = environment("SSL_CERT_DIR")) curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());

  const CURLcode code = curl_easy_perform(curl);
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  std::string next = location == nullptr ? "" : location;
  curl_easy_reset(curl);  // Drops the pointers into this frame, and keeps the connection.

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK) throw_failure(code, detail.data(), origin, stall_);
  return next;
}

std::string percent_encoded(std::string_view text, bool keep_slashes) {
  std::string encoded;
  for (const char c : text) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
                       c == '.' || c == '_' || (c == '/' && keep_slashes);
    encoded += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return encoded;
}

}  // namespace shardfit
