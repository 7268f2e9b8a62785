#include "dataset/row_converter.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <span>

#include "base/text.h"
#include "dataset/digest.h"
#include "dataset/shuffle.h"
#include "rows/detected_rows.h"
#include "rows/media_files.h"
#include "rows/preference_rows.h"
#include "rows/row_fields.h"
#include "rows/row_images.h"
#include "rows/token_row.h"
#include "templates/image_tokens.h"
#include "templates/transcript.h"
#include "templates/turns.h"

namespace shardfit {
namespace {

constexpr std::size_t kFirstNegative = 2;

bool is_empty(const Conversation& text) {
  return std::ranges::all_of(text.messages,
                             [](const Message& message) { return message.is_system() || trim(message.text).empty(); });
}

// Gathers texts for a digest. White space around them makes no other row.
class Identity {
 public:
  Identity& add(std::string_view text) {
    text_.append(trim(text)) += '\0';
    return *this;
  }

  Identity& add(const Conversation& conversation) {
    for (const Message& message : conversation.messages) {
      if (message.is_system() && message.text.empty()) continue;
      add(message.role).add(text_with_thought(message));
      for (const ToolCall& call : message.calls) add(call.name).add(call.arguments);
    }
    for (const std::string& image : conversation.images) add(image);
    return add(conversation.tools);
  }

  Identity& add_tokens(std::span<const int32_t> ids) { return add(digest_of(std::as_bytes(ids)).hex()); }

  std::uint64_t value() const { return digest_of(std::as_bytes(std::span(text_))).low; }

 private:
  std::string text_;
};

// To pretrain on a conversation, LLaMA-Factory takes its first prompt and ms-swift its last turn. This is all that is
// said, a message on each line.
std::string all_that_is_said(const Conversation& conversation) {
  std::string text;
  for (const Message& message : conversation.messages) {
    if (!message.calls.empty()) throw BadRow("it has a tool call, which needs a chat template");
    if (message.loss == false) throw BadRow("an answer is marked as not to be learned, and pretraining learns all");
    append_apart(text, text_with_thought(message));
  }
  return text;
}

// Whether it has a system text, or anything before its last prompt.
bool has_history(const Conversation& conversation) {
  std::span<const Message> rest = conversation.messages;
  if (rest.back().is_answer()) rest = rest.first(rest.size() - 1);
  if (!rest.empty() && rest.back().role == kUserRole) rest = rest.first(rest.size() - 1);
  return std::ranges::any_of(rest,
                             [](const Message& message) { return !message.is_system() || !message.text.empty(); });
}

std::string pretraining_text(const Json& row, const DataSource& source, ConvertedRow& result) {
  const Columns& columns = source.columns;
  if (source.formatting == Formatting::kAlpaca) {
    if (field(row, columns.prompt).is_null() && field(row, columns.query).is_null()) {
      throw BadRow(
          fmt::format("{} is missing or null", in_quotes(columns.prompt.empty() ? columns.query : columns.prompt)));
    }
    return joined_prompt(row, columns.prompt, columns.query);
  }
  if (source.formatting == Formatting::kDetected && !field(row, "text").is_null()) return required_text(row, "text");
  Conversation conversation = read_conversation(row, source);
  result.remarks = std::move(conversation.remarks);
  return all_that_is_said(conversation);
}

void convert_text(const Json& row, const DataSource& source, RowUse use, const RowEncoder* encoder,
                  ConvertedRow& result) {
  const std::string text = pretraining_text(row, source, result);
  result.well_formed = true;
  result.identity = Identity().add(text).value();
  if (encoder == nullptr) return;
  if (use == RowUse::kText) {
    result.pieces = encoder->encode_text(text);
  } else {
    encoder->append_text(text, result.pieces.emplace_back().ids);
  }
}

void admit(Conversation& conversation, const DataSettings& settings, ConvertedRow& result) {
  if (!settings.template_name.empty()) check_roles(conversation);
  result.well_formed = true;
  result.remarks = std::move(conversation.remarks);
  result.has_tools = !conversation.tools.empty();
  result.has_images |= !conversation.images.empty();
}

void convert_conversation(const Json& row, const RowImages& images, const DataSource& source,
                          const DataSettings& settings, const RowEncoder* encoder, ConvertedRow& result) {
  Conversation conversation = read_conversation(row, source);
  images.place(conversation);
  admit(conversation, settings, result);
  const std::vector<Message>& messages = conversation.messages;
  const bool is_chat = settings.traits().has_answers;
  const Message& first = *std::ranges::find_if_not(messages, &Message::is_system);
  if (is_chat && source.formatting == Formatting::kDetected && (first.is_answer() || first.text.empty())) {
    if (settings.use_chat_template && lacks_prompt(row)) throw BadRow("it has no prompt");
    result.remarks.emplace_back("there is no prompt before the first answer");
  }
  const bool may_end_with_user =
      source.rules.may_end_with_user && (!is_chat || std::ranges::any_of(messages, &Message::is_answer));
  if (conversation.ends_with_user() && !may_end_with_user) throw BadRow("the last message has no answer");
  result.identity = Identity().add(conversation).value();
  const auto is_learned = [](const Message& message) { return message.is_answer() && message.loss != false; };
  if (is_chat && !settings.train_on_prompt && std::ranges::none_of(messages, is_learned)) {
    throw BadRow("each of its answers is marked as not to be learned");
  }
  if (!is_chat && has_history(conversation)) {
    conversation.messages = {assistant_message(all_that_is_said(conversation))};
  }
  if (encoder != nullptr) result.pieces = encoder->encode(std::move(conversation));
}

void convert_pair(const Json& row, const RowImages& images, const DataSource& source, const DataSettings& settings,
                  const RowEncoder* encoder, ConvertedRow& result) {
  PreferencePair pair = read_pair(row, source);
  images.place(pair.chosen);
  images.place(pair.rejected, /*is_rejected=*/true);
  const bool are_equal = Identity().add(pair.chosen).value() == Identity().add(pair.rejected).value();
  admit(pair.rejected, settings, result);
  admit(pair.chosen, settings, result);
  result.identity = Identity().add(pair.chosen).add(pair.rejected).value();
  if (are_equal && settings.rules.drops_equal_pairs) throw BadRow("its two answers are the same");
  result.score = settings.traits().gives_score ? pair.margin : 0;
  if (encoder == nullptr) return;
  std::array rows = {encoder->encode_whole(std::move(pair.chosen)), encoder->encode_whole(std::move(pair.rejected))};
  encoder->limit_answers(rows);
  if (rows[0].ids == rows[1].ids) {
    result.remarks.emplace_back(are_equal ? "the two answers are the same"
                                          : "the two answers do not differ before the cut");
  }
  result.pieces.push_back(encoder->join_pair(std::move(rows[0]), std::move(rows[1])));
}

void convert_rated(const Json& row, const RowImages& images, const DataSource& source, const DataSettings& settings,
                   const RowEncoder* encoder, ConvertedRow& result) {
  RatedAnswer rated = read_rated(row, source);
  images.place(rated.conversation);
  admit(rated.conversation, settings, result);
  result.identity = Identity().add(rated.conversation).value();
  result.score = rated.is_desirable ? 1 : 0;
  if (encoder == nullptr) return;
  EncodedRow whole = encoder->encode_whole(std::move(rated.conversation));
  encoder->limit_answers({&result.pieces.emplace_back(whole), 1});
  whole.remarks.clear();
  if (result.pieces.front().cut) result.pieces.push_back(std::move(whole));
}

void convert_tokens(const Json& row, const RowImages& images, RowUse use, const DataSettings& settings,
                    const RowEncoder* encoder, ConvertedRow& result) {
  std::vector<TokenSequence> sequences = read_token_row(row);
  result.well_formed = true;
  Identity identity;
  for (const TokenSequence& each : sequences) identity.add_tokens(each.ids);
  for (const std::string& image : images.listed()) identity.add(image);
  result.has_images = !images.listed().empty();
  result.identity = identity.value();
  result.is_tokens = true;
  if (use != RowUse::kTextStream) {
    std::erase_if(sequences, [](const TokenSequence& each) { return count_targets(each.labels) == 0; });
  }
  if (sequences.empty()) throw BadRow("it has no token to learn");
  if (sequences.size() > 1 && !settings.packing) {
    result.remarks.emplace_back("several sequences are packed, and without `packing` a batch counts each of them");
  }
  if (encoder == nullptr) return;
  const ImageTokens* image_tokens = encoder->images();
  const std::vector<RowImage> measured =
      image_tokens ? image_tokens->measure(images.listed()) : std::vector<RowImage>();
  std::span<const RowImage> unplaced = measured;
  for (TokenSequence& each : sequences) {
    if (use != RowUse::kTextStream) {
      EncodedRow whole{std::move(each.ids), std::move(each.labels)};
      if (image_tokens != nullptr) image_tokens->find(whole, unplaced);
      std::ranges::move(encoder->fit(std::move(whole)), std::back_inserter(result.pieces));
    } else if (count_targets(each.labels) + 1 == std::ssize(each.ids)) {
      result.pieces.push_back({.ids = std::move(each.ids)});
    } else {
      throw BadRow("some of its tokens are not to be learned, which needs `packing: false`");
    }
  }
  if (!unplaced.empty() || measured.size() < images.listed().size()) throw BadRow("it has an image without tokens");
}

// The repeats depend on the seed and the anchor alone, not on the row's place or the thread.
void fix_negative_count(std::vector<EncodedRow>& texts, int64_t wanted, int64_t seed) {
  const std::size_t own = texts.size() - kFirstNegative;
  if (own == 0 && wanted > 0) throw BadRow("there is no negative to make up INFONCE_HARD_NEGATIVES from");
  NumpyGenerator random(digest_of(std::as_bytes(std::span(texts.front().ids))).low + seed);
  texts.resize(kFirstNegative + wanted);
  for (std::size_t at = kFirstNegative + own; at < texts.size(); ++at)
    texts[at] = texts[kFirstNegative + random.up_to(own - 1)];
}

// Whether any went.
template <class Text, class Condition>
bool remove_negatives(std::vector<Text>& texts, const Condition& condition) {
  const std::size_t before = texts.size();
  texts.erase(std::remove_if(texts.begin() + kFirstNegative, texts.end(), condition), texts.end());
  return texts.size() < before;
}

void check_label(float label, EmbeddingLoss loss) {
  if (!std::isfinite(label)) throw BadRow(R"("label" is not a number)");
  if (loss == EmbeddingLoss::kOnlineContrastive && label != 0 && label != 1) {
    throw BadRow(R"("label" is not 0 or 1, as online_contrastive needs)");
  }
  if (loss == EmbeddingLoss::kContrastive && (label < 0 || label > 1)) {
    throw BadRow(R"("label" is not from 0 to 1, as contrastive needs)");
  }
  if (std::abs(label) > 1) throw BadRow(R"("label" is not from -1 to 1, as cosine_similarity needs)");
}

void convert_example(const Json& row, const EmbeddingSettings& settings, int64_t seed, const RowEncoder* encoder,
                     ConvertedRow& result) {
  EmbeddingTexts example = detect_embedding_texts(row);
  std::vector<Conversation>& texts = example.texts;
  const auto remark_if = [&](bool condition, const char* text) {
    if (condition) result.remarks.push_back(text);
  };
  result.well_formed = true;
  if (is_empty(texts[0])) throw BadRow("the anchor is an empty text");
  if (is_empty(texts[1])) throw BadRow("there is no positive, or it is an empty text");
  result.remarks = std::move(example.remarks);
  const bool pairs = !settings.takes_negatives();
  if (pairs) {
    result.score = example.label.value_or(1);
    check_label(result.score, settings.loss);
    remark_if(!example.label, R"(there is no "label", and the pair counts as alike)");
    remark_if(texts.size() > kFirstNegative, "the negatives are not used, because the loss takes pairs");
    texts.resize(kFirstNegative);
  } else {
    remark_if(remove_negatives(texts, is_empty), "a negative is an empty text, and is not used");
  }
  result.identity = Identity().add(texts[0]).add(texts[1]).value();
  if (!pairs && example.label == 0.0F) throw BadRow(R"(its "label" is 0, and infonce takes only pairs that are alike)");
  if (encoder == nullptr) return;

  std::vector<EncodedRow>& pieces = result.pieces;
  for (Conversation& text : texts) pieces.push_back(encoder->encode_for_embedding(std::move(text)));
  remark_if(remove_negatives(pieces, [&](const EncodedRow& text) { return text.ids == pieces[1].ids; }),
            "a negative is equal to its positive, and is not used");
  if (!pairs && settings.hard_negatives) fix_negative_count(pieces, *settings.hard_negatives, seed);
}

void convert_lone_text(const Json& row, const RowEncoder* encoder, ConvertedRow& result) {
  Conversation text = detect_lone_text(row);
  if (is_empty(text)) throw BadRow("its text is empty");
  result.well_formed = true;
  result.identity = Identity().add(text).value();
  if (encoder != nullptr) result.pieces.push_back(encoder->encode_keeping_suffix(std::move(text)));
}

}  // namespace

RowUse row_use(const DataSettings& settings) {
  if (settings.traits().rows == RowForm::kRelatedTexts) return RowUse::kExample;
  if (settings.traits().rows == RowForm::kRated) return RowUse::kRated;
  if (settings.traits().rows == RowForm::kPair)
    return settings.traits().gives_score ? RowUse::kScoredPair : RowUse::kPair;
  if (settings.traits().has_answers || settings.rules.texts_are_answers) return RowUse::kConversation;
  return settings.packing ? RowUse::kTextStream : RowUse::kText;
}

std::uint64_t identity_as_tokens(const EncodedRow& piece) { return Identity().add_tokens(piece.ids).value(); }

ConvertedRow RowConverter::convert(const Json& given, const DataSource& source, const RowEncoder* encoder,
                                   const Path& file) const {
  ConvertedRow result;
  RowImages images;
  try {
    refuse_tagged_media(given);
    const bool takes_images = reads_images && mentions_images(given, source);
    Json as_text = takes_images ? given : Json();
    if (takes_images) images = RowImages(as_text, source, settings, file);
    const Json& row = takes_images ? as_text : given;
    const bool learns_tokens = use == RowUse::kConversation || use == RowUse::kText || use == RowUse::kTextStream;
    if (learns_tokens && holds_tokens(row, source)) {
      convert_tokens(row, images, use, settings, encoder, result);
    } else if (use == RowUse::kConversation) {
      convert_conversation(row, images, source, settings, encoder, result);
    } else if (use == RowUse::kExample) {
      convert_example(row, embedding, settings.split_seed, encoder, result);
    } else if (use == RowUse::kPair || use == RowUse::kScoredPair) {
      convert_pair(row, images, source, settings, encoder, result);
    } else if (use == RowUse::kRated) {
      convert_rated(row, images, source, settings, encoder, result);
    } else if (use == RowUse::kLoneText) {
      convert_lone_text(row, encoder, result);
    } else {
      convert_text(row, source, use, encoder, result);
    }
  } catch (const UnusableRow& bad) {
    return {.fault = bad.what(), .well_formed = true};
  } catch (const BadRow& bad) {
    return {.fault = bad.what(),
            .well_formed = result.well_formed,
            .identity = result.identity,
            .images_left_out = images.files()};
  }
  for (EncodedRow& piece : result.pieces) std::ranges::move(piece.remarks, std::back_inserter(result.remarks));
  return result;
}

}  // namespace shardfit
