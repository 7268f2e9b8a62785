#include "templates/own_template.h"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <mutex>
#include <nlohmann/json.hpp>
#include <semaphore>

#include "base/error.h"
#include "companion/companion.h"
#include "rows/texts.h"
#include "templates/tools.h"
#include "templates/transcript.h"

namespace shardfit {
namespace {

constexpr int kMostTemplateProcesses = 8;  // Together they take less memory than one rank's libraries will.
constexpr std::time_t kTimeOfAllVectors = 1'735'732'800;  // 1 January 2025. A text's vector must not change daily.

// transformers takes "tool_use" for a conversation with tools. Other names are for a caller to choose.
Json sources_of(const Tokenizer& tokenizer) {
  Json sources = {{"default", tokenizer.chat_template()}};
  if (const auto found = tokenizer.chat_templates().find("tool_use"); found != tokenizer.chat_templates().end()) {
    sources[found->first] = found->second;
  }
  return sources;
}

Json vocabulary_of(const Tokenizer& tokenizer, const ModelFacts& model, const std::string& eos) {
  std::vector<std::string> special;
  std::vector<std::string> stops = {eos};
  for (int32_t id = 0; id < std::min<int64_t>(tokenizer.size(), model.vocabulary); ++id) {
    if (tokenizer.is_special(id)) special.push_back(tokenizer.token_of(id).value_or(eos));
    if (std::ranges::count(model.stop_ids, id) > 0) stops.push_back(tokenizer.token_of(id).value_or(eos));
  }
  return {{"special", special}, {"stops", stops}};
}

Json template_setup(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                    const SpecialTokens& special) {
  Json tokens = tokenizer.named_tokens();
  tokens["eos_token"] = special.eos;
  tokens["pad_token"] = special.pad;
  const Json options = {{"system", settings.default_system ? Json(*settings.default_system) : Json()},
                        {"thinking", settings.enable_thinking},
                        {"learns_empty_thoughts", settings.learn_empty_thoughts},
                        {"learns_added_thoughts", settings.rules.learns_added_thoughts}};
  return {{"sources", sources_of(tokenizer)},
          {"tokens", tokens},
          {"vocabulary", vocabulary_of(tokenizer, model, special.eos)},
          {"options", options}};
}

std::vector<std::size_t> places_with_loss(const Transcript& transcript, bool loss) {
  std::vector<std::size_t> places;
  for (std::size_t at = 0; at < transcript.loss.size(); ++at) {
    if (transcript.loss[at] == loss) places.push_back(at);
  }
  return places;
}

bool repeats_a_speaker(const Conversation& conversation) {
  const auto repeats = [](const Message& one, const Message& next) { return one.role == next.role; };
  return std::ranges::adjacent_find(conversation.messages, repeats) != conversation.messages.end();
}

OwnTemplate::Rendering as_rendering(const Json& reply) {
  return {reply.at("rows").get<std::vector<OwnTemplate::Pieces>>(), reply.at("cut").get<bool>(),
          reply.at("remarks").get<std::vector<std::string>>()};
}

}  // namespace

// Starts a process when a caller finds none idle. After one failure every call fails at once, so that the other rows of
// a batch do not each wait for an endless loop.
class OwnTemplate::Processes {
 public:
  Processes(Json setup, std::string model) : setup_(std::move(setup)), model_(std::move(model)) {}

  // Returns what the service's load() did. Before any call().
  Json start_first() {
    idle_.push_back(std::make_unique<Companion>("templates"));
    return checked_call(*idle_.back(), "load", setup_);
  }

  Json call(std::string_view function, const Json& arguments) {
    places_.acquire();
    std::unique_ptr<Companion> process;
    Json reply;
    std::exception_ptr failure;
    try {
      process = take();
      reply = checked_call(*process, function, arguments);
    } catch (...) {
      failure = std::current_exception();
    }
    give_back(std::move(process), failure);
    if (failure) std::rethrow_exception(failure);
    return reply;
  }

 private:
  std::unique_ptr<Companion> take() {
    std::unique_ptr<Companion> process;
    if (const std::lock_guard lock(mutex_); failure_) {
      std::rethrow_exception(failure_);
    } else if (!idle_.empty()) {
      process = std::move(idle_.back());
      idle_.pop_back();
      return process;
    }
    process = std::make_unique<Companion>("templates");
    checked_call(*process, "load", setup_);
    return process;
  }

  void give_back(std::unique_ptr<Companion> process, const std::exception_ptr& failure) {
    const std::lock_guard lock(mutex_);
    if (!failure) idle_.push_back(std::move(process));
    if (!failure_) failure_ = failure;
    places_.release();
  }

  Json checked_call(Companion& process, std::string_view function, const Json& arguments) const {
    std::string cause;
    try {
      Json reply = process.call(function, arguments);
      if (!reply.contains("broken")) return reply;
      cause = reply["broken"];
    } catch (const OutOfTime&) {
      cause = "it takes too long on one conversation, and may loop for ever";
    }
    throw UserError(fmt::format(
        "the chat template of {} cannot be used: {}. Correct it, or name another with `template`.", model_, cause));
  }

  Json setup_;
  std::string model_;
  std::counting_semaphore<> places_{kMostTemplateProcesses};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Companion>> idle_;
  std::exception_ptr failure_;
};

OwnTemplate::OwnTemplate(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                         const SpecialTokens& special)
    : learns_prompts_(settings.train_on_prompt) {
  Json setup = template_setup(settings, tokenizer, model, special);
  fingerprint_ = setup.dump(-1, ' ', false, Json::error_handler_t::replace);
  const bool has_today = !settings.traits().gives_vector;
  if (has_today && contains(fingerprint_, "strftime_now")) fingerprint_ += today();
  setup["now"] = has_today ? std::time(nullptr) : kTimeOfAllVectors;  // One time for all rows.
  processes_ = std::make_unique<Processes>(std::move(setup), model.name);
  const Json loaded = processes_->start_first();
  stops_ = loaded.at("stops").get<std::vector<std::string>>();
  fingerprint_ += loaded.at("sample").get<std::string>();
}

OwnTemplate::~OwnTemplate() = default;

OwnTemplate::Rendering OwnTemplate::rows(const Conversation& conversation,
                                         std::optional<int64_t> longest_prompt) const {
  return as_rendering(ask(Request::kRows, conversation, longest_prompt));
}

OwnTemplate::Rendering OwnTemplate::question(const Conversation& conversation) const {
  return as_rendering(ask(Request::kQuestion, conversation));
}

std::string OwnTemplate::text(const Conversation& conversation) const {
  return ask(Request::kText, conversation).at("text");
}

// Many templates demand that the speakers alternate. Two messages from one speaker then become one.
Json OwnTemplate::ask(Request request, const Conversation& conversation, std::optional<int64_t> longest_prompt) const {
  const auto attempt = [&](bool joins_neighbours) {
    const Transcript transcript = transcript_of(conversation, {.joins_neighbours = joins_neighbours});
    Json arguments = {
        {"messages", transcript.messages}, {"tools", transcript.tools}, {"variables", transcript.arguments}};
    if (request == Request::kText) return processes_->call("text", arguments);
    const std::vector<std::size_t> answers = places_with_loss(transcript, true);
    SHARDFIT_ASSERT(!answers.empty());
    if (request == Request::kQuestion) {
      arguments["answer"] = answers.back();
      return processes_->call("question", arguments);
    }
    arguments["answers"] = answers;
    arguments["all_but"] = learns_prompts_ ? Json(places_with_loss(transcript, false)) : Json();
    arguments["longest_prompt"] = longest_prompt ? Json(*longest_prompt) : Json();
    return processes_->call("rows", arguments);
  };
  Json reply = attempt(false);
  if (reply.contains("fault") && repeats_a_speaker(conversation)) reply = attempt(true);
  if (reply.contains("fault")) throw BadRow(reply["fault"].get<std::string>());
  return reply;
}

}  // namespace shardfit
