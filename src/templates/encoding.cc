#include "templates/encoding.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <limits>

#include "base/error.h"
#include "templates/agent_template.h"
#include "templates/answered_rows.h"
#include "templates/chat_template_choice.h"
#include "templates/encoding_own.h"
#include "templates/encoding_rules.h"
#include "templates/image_cuts.h"
#include "templates/image_tokens.h"
#include "templates/jinja.h"

namespace shardfit {
namespace {

constexpr int kRulesVersion = 2;  // Raise it with any change to encoding*.cc or tools.cc that alters ids or labels.
constexpr int64_t kNoCutoff = std::numeric_limits<int32_t>::max();

EncodedRow slice(const EncodedRow& row, int64_t begin, int64_t size) {
  const int64_t end = std::min(begin + size, std::ssize(row.ids));
  EncodedRow piece{{row.ids.begin() + begin, row.ids.begin() + end},
                   {row.labels.begin() + begin, row.labels.begin() + end},
                   /*cut=*/true};
  piece.labels.front() = kNoLabel;
  if (!row.weights.empty()) piece.weights.assign(row.weights.begin() + begin, row.weights.begin() + end);
  return piece;
}

void refuse_contradictions(const ChatTemplate& chat, const DataSettings& settings) {
  if (!settings.train_on_prompt || !settings.traits().has_answers) return;
  if (chat.efficient_eos) {
    throw UserError(
        fmt::format("`train_on_prompt` cannot be used with the template \"{}\", which needs the label of each prompt's "
                    "first token for the end of the answer before it. Switch it off.",
                    chat.name));
  }
  if (chat.assembly == Assembly::kOnePrefix) {
    throw UserError(
        "ChatGLM-6B cannot be trained on its prompts (`train_on_prompt`, or `loss_scale` all): each token of a prompt "
        "sees the next one, so that loss would mean nothing. Train on the answers only.");
  }
}

// A text's instruction goes before it, where the format has no other place for one.
void put_system_first(ChatTemplate& chat) {
  chat.system_place = SystemPlace::kFirstPrompt;
  chat.system = {"{x} "};
}

}  // namespace

struct RowEncoder::Parts {
  const Tokenizer& tokenizer;
  DataSettings settings;
  int64_t cutoff;
  bool shares_prompts;
  std::unique_ptr<OwnTemplate> own;  // If there is one, it makes the conversations' rows, and `chat` does not.
  ChatTemplate chat;
  ChatFormat format;
  Unstripping unstripping;
  bool learns_empty_thoughts = true;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::string fingerprint;
  std::unique_ptr<ImageTokens> images;

  // LLaMA-Factory's pretraining.
  int32_t text_end = 0;
  std::optional<int32_t> text_start;

  std::string cutoff_key() const { return fmt::format("`{}`", settings.rules.cutoff_key); }

  EncodedRow assemble(Conversation conversation, bool may_cut) const {
    const EncodingRules rules{chat, tokenizer, settings, format, unstripping, learns_empty_thoughts};
    const int64_t room = may_cut && settings.overlong == Overlong::kCutEachTurn ? cutoff : kNoCutoff;
    if (chat.assembly == Assembly::kJoined) return encode_joined(rules, std::move(conversation));
    if (chat.assembly == Assembly::kTurns) return encode_turns(rules, std::move(conversation), room);
    return encode_one_prefix(rules, std::move(conversation), room);
  }

  // Uncut. There are several where the model's own template rewrites earlier turns.
  std::vector<EncodedRow> rows_with_images(Conversation conversation) const {
    if (!images) throw UserError("this row has an image, but the tokenizer lacks the model's tokens for one.");
    const std::vector<RowImage> measured = images->measure(conversation.images);
    images->spell(conversation);
    std::vector<EncodedRow> rows;
    if (own) {
      rows = encode_own({*own, tokenizer, settings, kNoCutoff, &images->words()}, std::move(conversation));
    } else {
      rows.push_back(assemble(std::move(conversation), /*may_cut=*/false));
    }
    int64_t count = 0;
    for (EncodedRow& row : rows) count = images->expand(row, measured);
    if (count != std::ssize(measured)) throw BadRow("the template leaves out one of its images");
    return rows;
  }

  void cut_around_images(EncodedRow& row) const {
    if (settings.overlong != Overlong::kCutEachTurn) {
      cut_text(row, cutoff, /*keeps_end=*/settings.overlong == Overlong::kKeepEnd);
    } else if (settings.mask_history || settings.train_on_prompt) {  // The labels do not show the turns.
      cut_text(row, cutoff, /*keeps_end=*/settings.mask_history);
    } else {
      cut_text_of_turns(row, cutoff);
    }
  }

  std::vector<int32_t> ids_to_embed(Conversation conversation) const {
    std::vector<Message>& messages = conversation.messages;
    const auto text = std::ranges::find(messages.rbegin(), messages.rend(), kUserRole, &Message::role);
    if (text != messages.rend()) text->text.insert(0, settings.text_prompt);
    if (!own) return assemble(std::move(conversation), /*may_cut=*/false).ids;
    std::vector<int32_t> ids;
    tokenizer.encode(own->text(conversation), ids);
    return ids;
  }

  // Applies the job's rule for long rows to a whole one.
  std::vector<EncodedRow> limit(EncodedRow row, bool may_split, bool may_lose_start = true) const {
    const int64_t size = std::ssize(row.ids);
    std::vector<EncodedRow> rows;
    if (size <= cutoff) {
      rows.push_back(std::move(row));
    } else if (settings.overlong == Overlong::kDrop) {
      throw BadRow(fmt::format("it is longer than {} {}", cutoff_key(), cutoff));
    } else if (!row.images.empty()) {
      cut_around_images(rows.emplace_back(std::move(row)));
    } else if (settings.overlong == Overlong::kSplit && may_split) {
      for (int64_t begin = 0; begin < size; begin += cutoff) rows.push_back(slice(row, begin, cutoff));
    } else {
      const bool keeps_end = settings.overlong == Overlong::kKeepEnd && may_lose_start;
      rows.push_back(slice(row, keeps_end ? size - cutoff : 0, cutoff));
    }
    return rows;
  }

  std::vector<EncodedRow> with_targets(std::vector<EncodedRow> rows) const {
    const bool cut = std::ranges::any_of(rows, &EncodedRow::cut);
    std::erase_if(rows, [](const EncodedRow& row) { return count_targets(row.labels) == 0; });
    if (rows.empty()) {
      throw BadRow(cut ? fmt::format("{} leaves no token of an answer", cutoff_key()) : "it has no token to learn");
    }
    rows.back().cut |= cut;
    return rows;
  }

  std::vector<EncodedRow> limit_all(std::vector<EncodedRow> whole) const {
    std::vector<std::string> remarks = std::move(whole.front().remarks);
    std::vector<EncodedRow> rows;
    for (EncodedRow& row : whole) {
      std::ranges::move(limit(std::move(row), /*may_split=*/true, /*may_lose_start=*/false), std::back_inserter(rows));
    }
    rows = with_targets(std::move(rows));
    rows.front().remarks = std::move(remarks);
    return rows;
  }

  // The saved model keeps its template and its eos, which that may print, and stops also where the answers end.
  void set_up_own(const ModelFacts& model) {
    check_agent_template(settings, tokenizer.chat_template());
    chat = *find_template(DataRules::kLlamaFactory, "empty");
    format = fit_template(chat, tokenizer, model);
    format.template_name.clear();
    own = std::make_unique<OwnTemplate>(settings, tokenizer, model, format.special_tokens);
    for (const std::string& stop : own->stops()) {
      const std::optional<int32_t> id = usable_token(tokenizer, model, stop);
      if (id && std::ranges::count(format.stop_ids, *id) == 0) format.stop_ids.push_back(*id);
    }
  }

  void set_up_named(ChatTemplate chosen, const ModelFacts& model) {
    chat = std::move(chosen);
    apply_agent_template(settings, chat);
    std::string name = chat.name;
    const bool is_swift_hybrid = chat.assembly == Assembly::kJoined && chat.thinking == Thinking::kHybrid;
    learns_empty_thoughts = settings.learn_empty_thoughts && !(is_swift_hybrid && settings.hides_empty_thoughts);
    if (is_swift_hybrid ? !settings.adds_empty_thoughts : settings.preserve_thinking == false) {
      chat.thinking = Thinking::kAlways;
    }
    if (!settings.use_chat_template) chat = without_chat(chat);
    if (settings.traits().gives_vector && settings.template_name.empty() && name == "dummy") {
      put_system_first(chat);
      name.clear();  // The name would stand for ms-swift's, which has no system text.
    }
    refuse_contradictions(chat, settings);

    format = fit_template(chat, tokenizer, model);
    format.template_name = std::move(name);
    if (!settings.template_name.empty() && chat.assembly == Assembly::kTurns) {
      unstripping = Unstripping(tokenizer, chat);
    }
    // A model that sees no conversations keeps its own chat template.
    if (settings.traits().has_answers || (settings.traits().gives_vector && settings.use_chat_template)) {
      format.jinja = make_jinja(chat, settings, format.special_tokens.eos, image_words(tokenizer, model));
    }
  }

  void set_up_images(const ModelFacts& model) {
    using Gaps = ImageTokens::Gaps;
    std::optional<ImageWords> words = image_words(tokenizer, model);
    if (!words || !model.images) return;
    const Gaps gaps = own                                  ? Gaps::kAfterTemplate
                      : chat.assembly == Assembly::kJoined ? Gaps::kAfterTokenizer
                                                           : Gaps::kInMessages;
    images = std::make_unique<ImageTokens>(settings, tokenizer, *model.images, *std::move(words), model.folder, gaps);
  }

  void set_up_pretraining(const ModelFacts& model) {
    text_end = format.stop_ids.front();
    if (chat.name == "llama3") text_end = usable_token(tokenizer, model, "<|end_of_text|>").value_or(text_end);
    if (tokenizer.framing().add_bos_token) text_start = usable_token(tokenizer, model, format.special_tokens.bos);
  }

  std::string describe() const {
    std::string text = fmt::format(
        "{} {} {} {} {} {} {} {} {} {} {} {} {} {} {}\n", kRulesVersion, static_cast<int>(settings.task),
        settings.rules.name, static_cast<int>(settings.overlong), cutoff, settings.use_chat_template,
        settings.enable_thinking, settings.train_on_prompt, settings.mask_history, learns_empty_thoughts,
        format.stop_ids.front(), format.pad_id, text_end, text_start.value_or(-1), settings.template_name.empty());
    text += fmt::format("{} {} {} {}\n", settings.as_questions, shares_prompts, jinja_literal(settings.text_prompt),
                        jinja_literal(settings.agent_template));
    if (images) text += images->fingerprint();
    if (own) return text + own->fingerprint();
    bool prints_date = false;
    for (const Slots* slots : {&chat.prefix, &chat.system, &chat.user, &chat.observation, &chat.assistant, &chat.call,
                               &chat.separator, &chat.suffix, &chat.closing}) {
      for (const Slot& slot : *slots) {
        text += fmt::format("{} {} ", slot.id, jinja_literal(slot.text));
        prints_date |= contains(slot.text, "{date}") || contains(slot.text, "{iso_date}");
      }
      text += '\n';
    }
    return text + make_jinja(chat, settings, format.special_tokens.eos) + (prints_date ? today() : "");
  }
};

RowEncoder::RowEncoder(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                       int64_t cutoff) {
  SHARDFIT_ASSERT(cutoff > 0);
  auto parts = std::make_unique<Parts>(Parts{tokenizer, settings, cutoff, model.shares_prompts});
  if (std::optional<ChatTemplate> chat = choose_template(settings, tokenizer, model, parts->notes, parts->warnings)) {
    parts->set_up_named(*std::move(chat), model);
  } else {
    parts->set_up_own(model);
  }
  parts->set_up_pretraining(model);
  parts->set_up_images(model);
  parts->fingerprint = parts->describe();
  parts_ = std::move(parts);
}

RowEncoder::RowEncoder(RowEncoder&&) noexcept = default;
RowEncoder::~RowEncoder() = default;

const ChatFormat& RowEncoder::format() const { return parts_->format; }
const std::vector<std::string>& RowEncoder::notes() const { return parts_->notes; }
const std::vector<std::string>& RowEncoder::warnings() const { return parts_->warnings; }
const ImageTokens* RowEncoder::images() const { return parts_->images.get(); }
const std::string& RowEncoder::fingerprint() const { return parts_->fingerprint; }
bool RowEncoder::prints_date_for_tools() const { return parts_->chat.tool_style == ToolStyle::kLlama3; }

std::vector<EncodedRow> RowEncoder::encode(Conversation conversation) const {
  const Parts& parts = *parts_;
  if (!conversation.images.empty()) return parts.limit_all(parts.rows_with_images(std::move(conversation)));
  if (parts.own) {
    return parts.limit_all(
        encode_own({*parts.own, parts.tokenizer, parts.settings, parts.cutoff}, std::move(conversation)));
  }
  EncodedRow row = parts_->assemble(std::move(conversation), /*may_cut=*/true);
  return parts_->with_targets(parts_->limit(std::move(row), /*may_split=*/true));
}

EncodedRow RowEncoder::encode_whole(Conversation conversation) const {
  const Parts& parts = *parts_;
  const bool has_images = !conversation.images.empty();
  if (!parts.own && !has_images)
    return std::move(parts.with_targets({parts.assemble(std::move(conversation), /*may_cut=*/false)}).back());
  std::vector<EncodedRow> rows =
      has_images ? parts.rows_with_images(std::move(conversation))
                 : encode_own({*parts.own, parts.tokenizer, parts.settings, kNoCutoff}, std::move(conversation));
  if (rows.size() > 1)
    rows.back().remarks.emplace_back("only the last answer counts, as the template rewrites the others");
  return std::move(parts.with_targets(std::move(rows)).back());
}

void RowEncoder::limit_answers(std::span<EncodedRow> rows) const {
  if (parts_->settings.overlong == Overlong::kCutEachTurn) cut_alike(rows, parts_->cutoff);
  for (EncodedRow& row : rows) {
    row = std::move(parts_->with_targets(parts_->limit(std::move(row), /*may_split=*/false)).front());
  }
}

EncodedRow RowEncoder::join_pair(EncodedRow chosen, EncodedRow rejected) const {
  const DataSettings& settings = parts_->settings;
  for (EncodedRow* row : {&chosen, &rejected}) {
    if (!settings.traits().gives_score) break;
    row->weights.clear();
    while (settings.rules.scores_before_padding && row->ids.size() > 1 && row->ids.back() == parts_->format.pad_id) {
      row->ids.pop_back();
      row->labels.pop_back();
    }
  }
  return forked_row(std::move(chosen), rejected, parts_->shares_prompts);
}

std::vector<EncodedRow> RowEncoder::fit(EncodedRow row) const {
  const ImageRecord* image = row.images.empty() ? nullptr : &row.images.back().record;
  const int64_t kept = std::max<int64_t>(parts_->cutoff, image ? image->place.first_token + image->tokens + 1 : 0);
  while (std::ssize(row.ids) > kept && row.labels.back() == kNoLabel) {  // Padding, which nothing marks.
    row.ids.pop_back();
    row.labels.pop_back();
  }
  return parts_->with_targets(parts_->limit(std::move(row), /*may_split=*/true));
}

std::vector<EncodedRow> RowEncoder::encode_text(std::string_view text) const {
  if (parts_->settings.rules.texts_are_answers) return encode({.messages = {assistant_message(std::string(text))}});
  // The bos is encoded with the text, which decides whether SentencePiece puts a space after it.
  std::vector<int32_t> ids;
  append_text(parts_->text_start ? parts_->format.special_tokens.bos + std::string(text) : text, ids);
  const bool cut = std::ssize(ids) > parts_->cutoff;
  if (cut) ids.resize(parts_->cutoff);
  std::vector<EncodedRow> rows;
  rows.push_back(label_block(std::move(ids)));
  rows.back().cut = cut;
  return parts_->with_targets(std::move(rows));
}

void RowEncoder::append_text(std::string_view text, std::vector<int32_t>& ids) const {
  parts_->tokenizer.encode(text, ids);
  ids.push_back(parts_->text_end);
}

EncodedRow RowEncoder::label_block(std::vector<int32_t> ids) const {
  if (parts_->text_start && !ids.empty()) ids.front() = *parts_->text_start;
  EncodedRow row{.labels = ids};
  // LLaMA-Factory hides every pad, and so the end of each text too where one token is both.
  if (parts_->format.pad_id != parts_->text_end) std::ranges::replace(row.labels, parts_->format.pad_id, kNoLabel);
  row.ids = std::move(ids);
  return row;
}

EncodedRow RowEncoder::encode_for_embedding(Conversation conversation) const {
  EncodedRow whole{.ids = parts_->ids_to_embed(std::move(conversation))};
  if (whole.ids.empty()) throw BadRow("a text is empty");
  whole.labels = whole.ids;
  EncodedRow row = std::move(parts_->limit(std::move(whole), /*may_split=*/false).front());
  row.labels.clear();
  return row;
}

EncodedRow RowEncoder::encode_keeping_suffix(Conversation conversation) const {
  if (parts_->settings.overlong != Overlong::kKeepStart) return encode_for_embedding(std::move(conversation));
  std::vector<int32_t> ids = parts_->ids_to_embed(conversation);
  if (ids.empty()) throw BadRow("a text is empty");
  const int64_t cutoff = parts_->cutoff;
  if (std::ssize(ids) <= cutoff) return {.ids = std::move(ids)};

  // The template's part is what two unlike texts have in common.
  const auto wrapped = [&](const char* text) {
    const bool is_answered = !conversation.ends_with_user();
    std::erase_if(conversation.messages, [](const Message& message) { return !message.is_system(); });
    conversation.messages.push_back(user_message(text));
    if (is_answered) conversation.messages.push_back(assistant_message(text));
    return parts_->ids_to_embed(conversation);
  };
  const std::vector<int32_t> one = wrapped("word");
  const std::vector<int32_t> other = wrapped("No 1");
  const int64_t prefix = std::ranges::mismatch(one, other).in1 - one.begin();
  const int64_t suffix = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first - one.rbegin();
  if (prefix + suffix >= cutoff) {
    throw BadRow(fmt::format("the template alone fills {} {}", parts_->cutoff_key(), cutoff));
  }
  ids.erase(ids.begin() + (cutoff - suffix), ids.end() - suffix);
  return {.ids = std::move(ids), .cut = true};
}

}  // namespace shardfit
