// Chat templates as data: the tables of both dialects, and a template fitted to a tokenizer.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rows/texts.h"
#include "templates/chat_format.h"
#include "templates/thought.h"
#include "templates/tools.h"

namespace shardfit {

// A piece of a row. In text, {x} stands for the message, {round0} and {round1} for the turn's number counted from 0 or
// from 1, and {date} and {iso_date} for today.
struct Slot {
  enum class Kind { kText, kToken, kBos, kEos };  // A token is looked up in the vocabulary, not encoded.

  Slot(const char* words) : text(words) {}
  Slot(std::string words, Kind what = Kind::kText, int32_t token = -1)
      : text(std::move(words)), kind(what), id(token) {}

  std::string text;
  Kind kind = Kind::kText;
  int32_t id = -1;  // Of a token, once fitted.
};
using Slots = std::vector<Slot>;

// `pattern` with its placeholders replaced. Those inside `message` stay as they are.
std::string expand(std::string_view pattern, std::string_view message, int64_t round = 0);

// How the pieces of a template become ids and labels.
enum class Assembly {
  kTurns,      // LLaMA-Factory's: each slot is encoded apart, and all of `assistant` is learned.
  kJoined,     // ms-swift's: neighbouring texts that are both learned, or both not, are encoded together.
  kOnePrefix,  // ChatGLM-6B's: the earlier turns are part of the prompt, and only the last answer is learned.
};

enum class SystemPlace { kOwnTurn, kOwnTurnAlways, kFirstPrompt, kLastPrompt, kNowhere };

constexpr const char* kNoPlaceForSystem = "it has a system text, for which the template has no place";

// Mistral's models come with their default system text in this file.
constexpr const char* kSystemPromptFile = "SYSTEM_PROMPT.txt";

// As Python's str.strip(), which also knows the spaces of other scripts. `text` is valid UTF-8.
std::string_view strip_spaces(std::string_view text);

// A row is `prefix`, `system`, and for each turn `user` or `observation`, then `assistant` or `call`.
struct ChatTemplate {
  std::string name;
  Assembly assembly = Assembly::kTurns;
  Slots prefix;
  Slots system = {"{x}"};
  Slots user = {"{x}"};
  Slots observation;          // Empty in the table: as `user`.
  std::string answer_header;  // The end of `user` and `observation` that opens the answer.
  Slots assistant = {"{x}"};
  Slots call;                       // Empty in the table: as `assistant`.
  std::string before_calls = "\n";  // After an answer's text. The two then take the frame of `assistant`.
  std::string between_results = "\n</tool_response>\n<tool_response>\n";
  SystemPlace system_place = SystemPlace::kOwnTurn;
  std::string default_system;
  ToolStyle tool_style = ToolStyle::kAction;
  Thinking thinking = Thinking::kNone;
  ThoughtWords thought;

  std::vector<std::string> markers;  // What the model should have a token for.
  std::string signature;             // What a Jinja template of the same format contains.
  std::vector<std::string> stops;    // These end generation, where the tokenizer has them.

  // Assembly::kTurns.
  bool replaces_eos = false;  // With the first of `stops`.
  bool efficient_eos =
      false;  // Answers have no eos. It is the label of the next prompt's first token, and ends the row.

  // Assembly::kJoined and kOnePrefix.
  Slots separator;  // After each answer but the last.
  Slots suffix;     // After the last.

  // Assembly::kJoined.
  bool uses_framing =
      false;                // The row gets what the tokenizer adds to a text: at the start of `prefix`, and `closing`.
  Slots closing;            // Once fitted. Takes the place of `suffix`, also in a row that ends with the user.
  std::string open_answer;  // Ends a row that ends with the user.
  bool answers_itself = false;  // Such a row gets an empty answer instead.
  bool last_turn_only = false;
  bool trims_answers = false;        // Of newlines.
  bool trims_answer_header = false;  // Its newline is left out before a call, and where it ends the row.
  bool trims_messages = false;       // Of white space, and a thought that opens an answer is put in `thought`'s words.
  bool trims_before_calls = false;   // The answer's text, and an empty thought that is all of it.
  bool quotes_results = false;       // Each is a JSON string.
  bool reads_system_file = false;    // `default_system` is the model's kSystemPromptFile.
  std::string whole_system_start;    // A system text that starts so stands in place of `prefix` and `system`.
  std::string channel_mark;          // An answer that does not start so gets `default_channel` before it.
  std::string default_channel;
  bool keeps_thoughts = false;  // Of earlier answers, even where only the last is learned.
};

// What a template that thinks makes of the answers before the last.
enum class EarlierAnswers { kLoseThoughts, kAsWritten, kLikeTheLast };
EarlierAnswers earlier_answers(const ChatTemplate& chat, const DataSettings& settings);

const std::vector<ChatTemplate>& known_templates(const DataRules& rules);

// Null if that dialect has none of that name.
const ChatTemplate* find_template(const DataRules& rules, std::string_view name);

// Throws UserError if the job names a template that is not known. Needs no tokenizer.
void check_template_name(const DataSettings& settings);

// Throws UserError.
ChatTemplate make_custom_template(const CustomTemplate& custom);

// What remains of `chat` with use_chat_template off: the last prompt, its answer and an eos.
ChatTemplate without_chat(const ChatTemplate& chat);

// The id of `token`, if the tokenizer has it and the model has an embedding for it.
std::optional<int32_t> usable_token(const Tokenizer& tokenizer, const ModelFacts& model, std::string_view token);

// Whether it is ChatGLM-6B, where all that precedes <sop> attends both ways.
bool has_prefix_mask(const Tokenizer& tokenizer, const ModelFacts& model);

// Leaves only text and tokens with ids in `chat`, and returns the format without its Jinja. Throws UserError if the
// template needs an eos and the model has none.
ChatFormat fit_template(ChatTemplate& chat, const Tokenizer& tokenizer, const ModelFacts& model);

}  // namespace shardfit
