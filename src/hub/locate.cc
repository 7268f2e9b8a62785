#include "hub/locate.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <mutex>

#include "base/log.h"
#include "base/text.h"
#include "hub/digest.h"
#include "hub/download.h"
#include "hub/family.h"
#include "hub/modelscope.h"
#include "hub/weight_files.h"

namespace shardfit {
namespace {

constexpr std::string_view kIdPrefix = "hf://";
constexpr const char* kConfigFile = "config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";
// The tokenizer itself is last, so that an interrupted download that has it has the others too.
constexpr std::array kTextFiles = {"generation_config.json",
                                   "tokenizer_config.json",
                                   "special_tokens_map.json",
                                   "chat_template.jinja",
                                   "added_tokens.json",
                                   "vocab.json",
                                   "merges.txt",
                                   "tokenizer.model",
                                   "ice_text.model",
                                   "qwen.tiktoken",
                                   kTokenizerFile};
constexpr std::chrono::milliseconds kQuickDeadline{3000};
constexpr int kListingTries = 4;
constexpr std::size_t kMaxCodeFiles = 64;

bool is_id_part(std::string_view part) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789_.-";
  const auto lacks = [part](std::string_view text) { return part.find(text) == std::string_view::npos; };
  return !part.empty() && part.size() <= 96 && lower(part).find_first_not_of(kAllowed) == std::string::npos &&
         part.front() != '.' && part.front() != '-' && lacks("..") && lacks("--");
}

bool is_id(std::string_view text) {
  const std::size_t slash = text.find('/');
  return slash != std::string_view::npos && is_id_part(text.substr(0, slash)) && is_id_part(text.substr(slash + 1));
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

const char* offline_variable() {
  for (const char* name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
    const std::string value = lower(environment(name).value_or(""));
    if (value == "1" || value == "true" || value == "yes" || value == "on") return name;
  }
  return nullptr;
}

// The model's own Python files, which a saved model needs beside it. They are copied and never run.
std::vector<std::string> code_files(const Listing& listing) {
  std::vector<std::string> names;
  for (const std::string& name : listing.files) {
    const bool is_code = name.ends_with(".py") && name.find('/') == std::string::npos && stays_inside_folder(name);
    if (is_code && name != kChatGlmCodeFile && names.size() < kMaxCodeFiles) names.push_back(name);
  }
  return names;
}

// What the Hub has said to this process; empty where it did not answer. A command that asks for the config first and
// for the weights later thus makes one request, and gets one commit.
struct Answers {
  std::mutex mutex;
  std::map<std::string, std::optional<Listing>> by_revision;
};

Answers& answers() {
  static Answers instance;
  return instance;
}

// One request for a model on the Hub.
class Locator {
 public:
  Locator(const ModelRequest& request, std::string id)
      : request_(request),
        id_(std::move(id)),
        cache_(request.cache_dir.empty() ? standard_cache() : request.cache_dir, id_),
        cached_(cache_.commit_of(request.revision).value_or("")) {}

  bool was_downloaded() const { return !cached_.empty() && cache_.has(cached_, kConfigFile); }

  Path locate() {
    if (const char* variable = offline_variable()) {
      if (const auto missing = first_missing()) {
        throw UserError(
            fmt::format("{}: {} of revision {} is not in the cache at {}, and {} forbids downloads. Unset "
                        "it, or give the model's folder.",
                        id_, *missing, in_quotes(request_.revision), cache_.root().string(), variable));
      }
      return cache_.snapshot(cached_);
    }
    const bool ready = !first_missing() && (!wants(ModelFiles::kTokenizer) || is_settled(kTokenizerFile));
    if (ready && is_sha1(request_.revision) && is_all_settled()) return cache_.snapshot(cached_);  // It cannot change.

    HubClient hub(id_);
    const std::optional<Listing> listing = ask(hub, ready);
    if (!listing) return cache_.snapshot(cached_);
    try {
      fetch(hub, *listing);
    } catch (const std::runtime_error& error) {
      // Only optional files were lacking: the cache may be another user's, filled by transformers.
      if (!ready || listing->commit != cached_) throw;
      log_warning(fmt::format("{} Using the files that the cache has.", error.what()));
    }
    // Last, so that an interrupted update leaves the revision at the older, whole snapshot.
    cache_.record_commit(request_.revision, listing->commit);
    return cache_.snapshot(listing->commit);
  }

 private:
  bool wants(ModelFiles files) const { return request_.files >= files; }

  bool is_settled(const char* name) const { return cache_.has(cached_, name) || cache_.is_known_absent(cached_, name); }

  bool is_all_settled() const {
    return !wants(ModelFiles::kTokenizer) ||
           std::ranges::all_of(kTextFiles, [this](const char* name) { return is_settled(name); });
  }

  // A file that the request cannot do without, and that the cached snapshot lacks.
  std::optional<std::string> first_missing() const {
    if (!was_downloaded()) return kConfigFile;
    return wants(ModelFiles::kWeights) ? missing_weight_file(cache_.snapshot(cached_)) : std::nullopt;
  }

  // Empty if the cached snapshot is to serve instead. One that is `ready` is worth only one short attempt.
  std::optional<Listing> ask(HubClient& hub, bool ready) const {
    const std::scoped_lock guard(answers().mutex);
    const auto [entry, is_new] =
        answers().by_revision.try_emplace(fmt::format("{} {} {}", hub.origin(), id_, request_.revision));
    std::optional<Listing>& listing = entry->second;
    if (listing || (ready && !is_new)) return listing;
    try {
      with_retries(ready ? 1 : kListingTries, [&] {
        listing = hub.list(request_.revision, ready ? std::optional(kQuickDeadline) : std::nullopt);
      });
    } catch (const TransientError& error) {
      if (const auto missing = first_missing()) {
        throw UserError(
            fmt::format("{}: {} is not in the cache, and {} cannot be reached: {}. Check the network, set "
                        "HF_ENDPOINT to a mirror, or give the model's folder.",
                        id_, *missing, hub.origin(), error.what()));
      }
      log_note(fmt::format("{} cannot be reached ({}). Using the cached copy of {}.", hub.origin(), error.what(), id_));
    } catch (const UserError& error) {
      if (!ready) throw;
      log_warning(fmt::format("{} Using the cached copy.", error.what()));
    }
    return listing;
  }

  void require_listed(const Listing& listing, const std::string& name) const {
    if (listing.files.contains(name)) return;
    throw UserError(
        fmt::format("{}: revision {} has no {}. Choose a repository that holds a whole model in the "
                    "transformers format, not GGUF or an adapter.",
                    id_, in_quotes(request_.revision), name));
  }

  std::vector<std::string> weight_files(HubClient& hub, const Listing& listing) const {
    for (const char* name : kWeightEntryPoints) {
      if (!listing.files.contains(name)) continue;
      if (!is_shard_index(name)) return {name};
      download(hub, cache_, id_, listing.commit, {name}, /*show_progress=*/false);
      return shards_of(cache_.snapshot(listing.commit) / name);
    }
    return {kWeightsFile};
  }

  void fetch(HubClient& hub, const Listing& listing) const {
    require_listed(listing, kConfigFile);
    std::vector<std::string> names;
    std::vector<std::string> absent;
    if (listing.files.contains(kChatGlmCodeFile)) names.emplace_back(kChatGlmCodeFile);
    names.emplace_back(kConfigFile);
    if (wants(ModelFiles::kTokenizer)) {
      for (const char* name : kTextFiles) (listing.files.contains(name) ? names : absent).emplace_back(name);
    }
    if (wants(ModelFiles::kWeights)) {
      std::ranges::move(code_files(listing), std::back_inserter(names));
      for (const std::string& name : weight_files(hub, listing)) {
        require_listed(listing, name);
        names.push_back(name);
      }
    }
    download(hub, cache_, id_, listing.commit, names, request_.show_progress);
    // Only now: a tokenizer.json that is known to be absent says that the tokenizer's other files have arrived.
    for (const std::string& name : absent) cache_.record_absent(listing.commit, name);
  }

  const ModelRequest& request_;
  std::string id_;
  RepoCache cache_;
  std::string cached_;  // The commit that the cache has for the revision, or "".
};

}  // namespace

Path locate_model(const ModelRequest& request) {
  const std::string& name = request.name_or_path;
  if (is_folder(name)) return name;
  if (std::error_code ignored; std::filesystem::exists(name, ignored)) {
    throw UserError(fmt::format("{}: this is a file. Give the folder that holds the model's config.json.", name));
  }

  const bool marked = name.starts_with(kIdPrefix);
  const std::string id = marked ? name.substr(kIdPrefix.size()) : name;
  if (!is_id(id)) {
    throw UserError(
        fmt::format("{}: there is no such folder. Give a model's folder, or a Hugging Face id of the form "
                    "owner/name.",
                    in_quotes(name, 400)));
  }
  if (!stays_inside_folder(request.revision)) {
    throw UserError(
        fmt::format("{}: {} cannot be a revision. Give a branch, a tag or a commit.", id, in_quotes(request.revision)));
  }

  if (const auto folder = marked ? std::nullopt : find_in_modelscope(id, request)) {
    if (request.show_progress && request.files == ModelFiles::kWeights) {
      log_note(fmt::format("Using {} from ModelScope's cache, at {}.", id, folder->string()));
    }
    return *folder;
  }

  Locator locator(request, id);
  // "saves/run1" has the form of an id. Where "saves" exists, it is far more likely a mistyped path.
  if (!marked && is_folder(Path(id).parent_path()) && !locator.was_downloaded()) {
    throw UserError(
        fmt::format("{0}: there is no such folder. Check the path; if you mean the Hugging Face id, write "
                    "{1}{0}.",
                    id, kIdPrefix));
  }
  return locator.locate();
}

}  // namespace shardfit
