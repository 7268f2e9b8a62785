#include "hub/hub_client.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/text.h"
#include "hub/cache.h"
#include "hub/digest.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;

constexpr Bytes kMaxListing = mib(32);
constexpr Bytes kMaxFile = gib(1024);
constexpr auto kFirstPause = 500ms;
constexpr auto kLongestPause = 60s;

std::string stored_token() {
  for (const char* variable : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = environment(variable)) return *token;
  }
  try {
    const auto path = environment("HF_TOKEN_PATH");
    return read_file(path ? Path(*path) : hugging_face_home() / "token", mib(1));
  } catch (const UserError&) {
    return "";  // Not logged in.
  }
}

std::string find_token() {
  std::string token(trim(stored_token()));
  if (!std::ranges::all_of(token, [](unsigned char c) { return c > ' ' && c < 0x7F; })) {
    throw UserError("The Hugging Face token holds white space or other stray characters. Set HF_TOKEN to it again.");
  }
  return token;
}

std::chrono::seconds stall_limit() {
  const auto text = environment("HF_HUB_DOWNLOAD_TIMEOUT");
  if (!text) return 30s;
  const auto value = parse_integer(*text);
  if (!value || *value < 1) {
    throw UserError(fmt::format("HF_HUB_DOWNLOAD_TIMEOUT is {}. Set it to a whole number of seconds, 1 or more.",
                                in_quotes(*text)));
  }
  return std::min<std::chrono::seconds>(std::chrono::seconds(*value), 24h);
}

std::string text_at(const nlohmann::json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string checksum_in(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  std::string checksum = lower(etag);
  std::erase(checksum, '"');
  return checksum;
}

// The redirect to a large file describes it, and the address that it leads to may be signed for GET alone.
bool describes_link(const HttpResponse& response) {
  return response.headers.contains("x-linked-etag") && response.headers.contains("x-linked-size");
}

}  // namespace

HubClient::HubClient(std::string id)
    : id_(std::move(id)),
      token_(find_token()),
      http_(environment("HF_ENDPOINT").value_or("https://huggingface.co"), token_, stall_limit()) {}

Listing HubClient::list(const std::string& revision, std::optional<std::chrono::milliseconds> deadline) {
  std::string body;
  const HttpResponse response =
      http_.send({.path = fmt::format("/api/models/{}/revision/{}", id_, percent_encoded(revision, false)),
                  .receive =
                      [&](const HttpResponse&, std::string_view bytes) {
                        body += bytes;
                        if (std::ssize(body) > kMaxListing.count) {
                          nonsense("its list of files is longer than " + format_bytes(kMaxListing));
                        }
                      },
                  .deadline = deadline});
  if (response.status != 200) refused(response, "revision " + in_quotes(revision));

  const nlohmann::json answer = nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false);
  const auto files = answer.find("siblings");
  if (files == answer.end() || !files->is_array()) nonsense("its answer is not a list of files");
  Listing listing{.commit = text_at(answer, "sha")};
  if (!is_sha1(listing.commit) || (is_sha1(revision) && listing.commit != revision)) {
    nonsense("it gives the commit as " + in_quotes(listing.commit));
  }
  for (const nlohmann::json& file : *files) listing.files.insert(text_at(file, "rfilename"));
  return listing;
}

RemoteFile HubClient::describe(const std::string& commit, const std::string& name) {
  const HttpResponse response = http_.send({.path = file_path(commit, name), .is_enough = describes_link});
  if (response.status != 200 && !(response.status / 100 == 3 && describes_link(response))) refused(response, name);
  const auto either = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };

  const std::string checksum = checksum_in(either("x-linked-etag", "etag"));
  if (!is_sha1(checksum) && !is_sha256(checksum)) {
    nonsense(fmt::format("the ETag of {} is {}, which is no checksum", name, in_quotes(checksum)));
  }
  const auto size = parse_integer(either("x-linked-size", "content-length"));
  if (!size || *size < 0 || *size > kMaxFile.count) nonsense("it gives no sensible size for " + name);
  if (const std::string served = response.header("x-repo-commit"); !served.empty() && served != commit) {
    nonsense(fmt::format("it serves {} from commit {} when asked for {}", name, in_quotes(served), commit));
  }
  return {commit, name, checksum, {*size}};
}

void HubClient::read(const RemoteFile& file, Bytes from, const std::function<void(Bytes, std::string_view)>& take) {
  std::optional<Bytes> place;
  const auto receive = [&](const HttpResponse& response, std::string_view bytes) {
    if (!place && response.status == 206 &&
        !response.header("content-range").starts_with(fmt::format("bytes {}-", from.count))) {
      nonsense(fmt::format("it sends another part of {} than was asked for", file.name));
    }
    const Bytes start = place.value_or(response.status == 206 ? from : Bytes{});
    const Bytes end = start + Bytes{std::ssize(bytes)};
    if (end > file.size) {
      nonsense(
          fmt::format("it sends more of {} than the {} it announced", file.name, counted(file.size.count, "byte")));
    }
    take(start, bytes);
    place = end;
  };
  const HttpResponse response =
      http_.send({.path = file_path(file.commit, file.name), .receive = receive, .from = from});
  if (response.status / 100 != 2) refused(response, file.name);
  if (place != file.size) throw TransientError("the reply ended early");
}

std::string HubClient::file_path(const std::string& commit, const std::string& name) const {
  return fmt::format("/{}/resolve/{}/{}", id_, commit, percent_encoded(name, /*keep_slashes=*/true));
}

void HubClient::refused(const HttpResponse& response, const std::string& subject) const {
  const std::string code = response.header("x-error-code");
  const char* token_advice =
      token_.empty() ? "set HF_TOKEN to a token that may read it" : "check that HF_TOKEN is valid and may read it";
  if (code == "GatedRepo") {
    throw UserError(
        fmt::format("{0}: this model is gated. Accept its terms at {1}/{0}, and {2}.", id_, origin(), token_advice));
  }
  if (code == "RevisionNotFound") {
    throw UserError(fmt::format("{}: it has no {}. Give one of its branches, tags or commits.", id_, subject));
  }
  const bool denied = response.status == 401 || response.status == 403 || response.status == 404;
  if (code == "EntryNotFound" || !denied) nonsense(fmt::format("it answers {} for {}", response.status, subject));
  throw UserError(
      fmt::format("{}: there is no such folder, and {} has no such model or denies access (status {} for "
                  "{}). Check the spelling; if the model is private, {}.",
                  id_, origin(), response.status, subject, token_advice));
}

void HubClient::nonsense(const std::string& problem) const {
  throw UserError(fmt::format("{}: {} does not behave like a model hub: {}. Check HF_ENDPOINT and any proxy.", id_,
                              origin(), problem));
}

void with_retries(int tries, const std::function<void()>& attempt, const std::function<Bytes()>& progress) {
  Bytes furthest = progress ? progress() : Bytes{};
  for (int failures = 0;;) {
    try {
      return attempt();
    } catch (const TransientError& error) {
      if (progress && progress() > furthest) {
        furthest = progress();
        failures = 0;
      }
      if (++failures >= tries) throw;
      if (error.retry_after) {
        std::this_thread::sleep_for(std::min(*error.retry_after, kLongestPause));
      } else {
        std::this_thread::sleep_for(kFirstPause * (1 << (failures - 1)));
      }
    }
  }
}

}  // namespace shardfit
