#include "cli/chat_session.h"

#include <fmt/core.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "generate/answer.h"
#include "generate/answer_text.h"
#include "generate/console.h"
#include "run/inputs.h"
#include "templates/image_tokens.h"

namespace shardfit {
namespace {

constexpr std::string_view kImageCommand = "/image ";

const char* finish_reason(const Answer& answer) {
  if (answer.stopped()) return "stop";
  return answer.ended() ? "length" : "interrupted";
}

class Session {
 public:
  explicit Session(const ChatParts& parts) : parts_(parts) {}

  void run() {
    if (console_.interactive())
      log_line("`clear` forgets the conversation, `exit` ends it, and Ctrl-C stops an answer.");
    while (const std::optional<std::string> message = console_.read_message()) {
      if (trim(*message) == "exit") return;
      if (trim(*message) == "clear") {
        parts_.dialogue.clear();
        if (console_.interactive()) log_line("The conversation is forgotten.");
      } else if (message->starts_with(kImageCommand) && parts_.dialogue.encoder().images() != nullptr) {
        attach(message->substr(kImageCommand.size()));
      } else if (std::optional<std::vector<int32_t>> prompt = ask(*message)) {
        reply(*message,
              Answer(*std::move(prompt), parts_.decoding, parts_.context, random_bits(parts_.seed, answers_++)));
      }
    }
  }

 private:
  // A person can try again. A script must not take the next answer for this one's.
  void report(const UserError& error) const {
    if (!console_.interactive()) {
      throw UserError(fmt::format("standard input, line {}: {}", console_.line(), error.what()));
    }
    log_error(error.what());
  }

  void attach(const std::string& written) {
    try {
      const ImageRecord& image = parts_.dialogue.attach(written, parts_.image_patches);
      if (!console_.interactive()) return;
      log_line(fmt::format("{}x{}, {}. It goes with the next message.", image.facts.width, image.facts.height,
                           counted(image.tokens, "token")));
    } catch (const UserError& error) {
      report(error);
    }
  }

  void decode(const std::vector<RowImage>& images) {
    images_.clear();
    pixels_.assign(images.size(), "");
    images_.reserve(images.size());
    for (const auto& [record, source] : images) {
      std::string& rgb = pixels_[images_.size()];
      rgb = parts_.dialogue.encoder().images()->reader().pixels(source, record.facts, record.steps());
      images_.push_back({record.place, {reinterpret_cast<const std::uint8_t*>(rgb.data()), rgb.size()}});
    }
  }

  std::optional<std::vector<int32_t>> ask(const std::string& message) {
    try {
      Dialogue::Prompt prompt = parts_.dialogue.ask(message, parts_.context, parts_.decoding.max_new_tokens);
      if (prompt.forgotten > 0) {
        log_note(fmt::format("the context of {} is full, so the model forgets the oldest {}.",
                             counted(parts_.context, "token"), counted(prompt.forgotten, "turn")));
      }
      decode(prompt.images);
      return std::move(prompt.ids);
    } catch (const UserError& error) {
      report(error);
      return std::nullopt;
    }
  }

  // Returns the text.
  std::string stream(Answer& answer) {
    const Console::Interruptible while_answering(console_);
    AnswerStream pieces(parts_.tokenizer, parts_.decoding.skip_special_tokens);
    std::string text;
    const auto show = [&](const std::string& piece) {
      text += piece;
      if (!parts_.json && !piece.empty()) print_result(console_.shows_on_terminal() ? without_controls(piece) : piece);
    };
    while (!answer.ended() && !Console::Interruptible::interrupted()) {
      const LanguageModel::Sequence sequence{0, answer.ids(), images_};
      answer.extend(parts_.model.next_logits({&sequence, 1}));
      if (!answer.stopped()) show(pieces.add(answer.ids().back()));
    }
    show(pieces.finish());
    return text;
  }

  void reply(const std::string& message, Answer answer) {
    const auto start = std::chrono::steady_clock::now();
    const int64_t computed_before = parts_.model.computed_tokens();
    std::string text = stream(answer);
    const auto list = [](std::span<const int32_t> ids) { return std::vector(ids.begin(), ids.end()); };
    if (parts_.json) {
      const Json line = {
          {"prompt", message},
          {"response", text},
          {"finish_reason", finish_reason(answer)},
          {"input_ids", list(answer.prompt())},
          {"output_ids", list(answer.generated())},
          {"cached_tokens", std::ssize(answer.ids()) - 1 - (parts_.model.computed_tokens() - computed_before)},
          {"seconds", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()}};
      print_result(line.dump(-1, ' ', /*ensure_ascii=*/console_.shows_on_terminal()) + "\n");
    } else {
      print_result(console_.interactive() ? "\n\n" : "\n");
      if (answer.ended() && !answer.stopped()) note_cut(answer);
    }
    parts_.dialogue.answered(std::move(text));
  }

  void note_cut(const Answer& answer) const {
    const int64_t tokens = std::ssize(answer.generated());
    log_note(fmt::format("the answer was cut off after {}. To allow more, raise {}.", counted(tokens, "token"),
                         tokens == parts_.decoding.max_new_tokens ? "--max_new_tokens" : "--max_length"));
  }

  const ChatParts& parts_;
  Console console_;
  int64_t answers_ = 0;
  std::vector<std::string> pixels_;  // Of the prompt that is being answered.
  std::vector<SequenceImage> images_;
};

}  // namespace

void converse(const ChatParts& parts) { Session(parts).run(); }

}  // namespace shardfit
