#include "templates/jinja.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::string_view kMark = "{# shardfit, ";
constexpr std::string_view kAfterRules = ": ";
constexpr std::string_view kAfterName = " #}{% set default_system = ";
constexpr std::string_view kBeforePart = " %}{% set own_template = ";  // Before each part of a custom template.
constexpr std::string_view kNoThinking = "{# trained without thinking #}";
constexpr std::string_view kLastAnswerOnly = "{# trained on last answers only #}";
constexpr std::array kCustomParts = {&CustomTemplate::system, &CustomTemplate::user, &CustomTemplate::assistant,
                                     &CustomTemplate::prefix, &CustomTemplate::stop};

constexpr const char* kIsResult = " in ['tool', 'tool_response', 'observation', 'ipython']";

// In these, the names in capitals stand for the template's ThoughtWords.
constexpr const char* kThoughtIntoContent =
    R"({% set thought = message.reasoning_content or message.thinking or message.reasoning %}{% if thought %})"
    R"({% set content = $OPEN ~ thought.strip('\n') ~ $CLOSE ~ content %}{% endif %})";

// LLaMA-Factory's removal of every thought from a text.
constexpr const char* kWithoutThoughts =
    R"({% macro without_thoughts(text) %}{% for piece in text.split($CLOSE) %})"
    R"({% if loop.last %}{{ piece }}{% elif $OPEN in piece %}{{ piece.split($OPEN)[0] }})"
    R"({% else %}{{ piece ~ $CLOSE }}{% endif %}{% endfor %}{% endmacro %})";

constexpr const char* kTrimmedAnswer =
    R"({% set content = content | trim %}{% if content.startswith($START) and $END in content %})"
    R"({% set parts = content.split($START, 1)[1].split($END, 1) %})"
    R"({% set content = $OPEN ~ (parts[0] | trim) ~ $CLOSE ~ parts[1].lstrip('\n') %}{% endif %})";

// Leaves `messages` with texts alone.
std::string parts_as_text(const ImageWords& images) {
  return "{% set plain = namespace(messages=[]) %}{% for message in messages %}"
         "{% if message.content and message.content is not string %}{% set text %}{% for part in message.content %}"
         "{% if part.type in ['image', 'image_url'] or part.image %}" +
         jinja_print(images.for_processor()) +
         (images.video.empty()
              ? ""
              : "{% elif part.type in ['video', 'video_url'] or part.video %}" + jinja_print(images.video)) +
         "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endset %}{% set message = dict(message, content=text) %}"
         "{% endif %}{% set plain.messages = plain.messages + [message] %}{% endfor %}"
         "{% set messages = plain.messages %}";
}

std::string when(const std::string& condition, const std::string& body) {
  return body.empty() ? "" : "{% if " + condition + " %}" + body + "{% endif %}";
}

std::string flat(const Slots& slots) {
  std::string text;
  for (const Slot& slot : slots) text += slot.text;
  return text;
}

class JinjaWriter {
 public:
  JinjaWriter(const ChatTemplate& chat, const DataSettings& settings, const std::string& eos)
      : chat_(chat), settings_(settings), eos_(eos), joined_(chat.assembly == Assembly::kJoined) {}

  std::string write(const std::optional<ImageWords>& images) const {
    std::string jinja = origin() + (images ? parts_as_text(*images) : "");
    if (chat_.thinking != Thinking::kNone && !joined_) jinja += worded(kWithoutThoughts);
    jinja += opening();
    if (chat_.assembly == Assembly::kOnePrefix) return jinja + one_prefix();
    jinja += "{% for message in turns %}{% set content = message.content or '' %}";
    if (chat_.trims_messages) jinja += when("message.role != 'assistant'", "{% set content = content | trim %}");
    jinja += when("not loop.first and loop.previtem.role == 'assistant'", jinja_print(flat(chat_.separator)));
    jinja += "{% if message.role == 'user' %}" + user();
    jinja += std::string("{% elif message.role") + kIsResult + " %}" + observation();
    jinja += "{% elif message.role == 'assistant' %}" + assistant();
    jinja += "{% elif message.role == 'system' %}" + jinja_pattern(flat(chat_.system), "{{ content }}");
    jinja += "{% else %}{{ raise_exception('Unknown role: ' ~ message.role) }}{% endif %}{% endfor %}";
    return jinja + ending();
  }

 private:
  bool loses_thoughts() const { return earlier_answers(chat_, settings_) == EarlierAnswers::kLoseThoughts; }

  std::string worded(std::string jinja) const {
    const ThoughtWords& words = chat_.thought;
    const std::array<std::pair<std::string_view, std::string_view>, 4> names = {
        {{"$OPEN", words.open}, {"$CLOSE", words.close}, {"$START", words.open_mark()}, {"$END", words.close_mark()}}};
    for (const auto& [name, text] : names) {
      for (std::size_t at = 0; (at = jinja.find(name, at)) != std::string::npos;) {
        jinja.replace(at, name.size(), jinja_literal(text));
      }
    }
    return jinja;
  }

  // What read_jinja_origin() reads. Prints nothing.
  std::string origin() const {
    std::string jinja(kMark);
    jinja.append(settings_.rules.name).append(kAfterRules);
    jinja.append(chat_.name).append(kAfterName).append(jinja_literal(chat_.default_system));
    if (const auto& custom = settings_.custom_template; custom && settings_.use_chat_template) {
      for (const auto part : kCustomParts) jinja.append(kBeforePart).append(jinja_literal((*custom).*part));
    }
    jinja += " %}";
    if (chat_.thinking != Thinking::kNone && !settings_.enable_thinking) jinja += kNoThinking;
    if (chat_.thinking != Thinking::kNone && loses_thoughts()) jinja += kLastAnswerOnly;
    return jinja;
  }

  // Prints the prefix and a system turn. Sets `turns`, and `inline_text`, which goes inside a prompt.
  std::string opening() const {
    const std::string prefix = jinja_pattern(flat(chat_.prefix), "");
    std::string jinja = chat_.whole_system_start.empty() ? prefix : "";
    jinja += "{% set state = namespace(round=0) %}{% set has_system = messages[0].role == 'system' %}";
    jinja += "{% set turns = messages[1:] if has_system else messages %}";
    if (chat_.last_turn_only) jinja += "{% set turns = turns[-2:] if turns[-1].role == 'assistant' else turns[-1:] %}";
    jinja += joined_ ? "{% set system = (messages[0].content or '') if has_system else default_system %}"
                     : "{% set system = (has_system and messages[0].content) or default_system %}";
    if (chat_.trims_messages) jinja += when("has_system", "{% set system = system | trim %}");
    const std::string listing =
        settings_.use_chat_template ? when("tools", describe_tools_jinja(chat_.tool_style)) : "";
    jinja += "{% set listing %}" + listing + "{% endset %}";
    const ToolPlace place = tool_place(chat_.tool_style);
    if (place == ToolPlace::kAfterSystem) jinja += "{% set system = system ~ listing %}";
    if (place == ToolPlace::kBeforeSystem) jinja += tools_before_jinja(chat_.tool_style);
    if (place == ToolPlace::kInsteadOfSystem) jinja += "{% set system = listing or system %}";
    if (!chat_.whole_system_start.empty()) {
      jinja += "{% if system.startswith(" + jinja_literal(chat_.whole_system_start) + ") %}{{ system }}";
      jinja += "{% set system = '' %}{% else %}" + prefix + "{% endif %}";
    }

    const std::string framed = jinja_pattern(flat(chat_.system), "{{ system }}");
    const char* wanted = joined_ ? "system" : "system or (tools is defined and tools is not none)";
    std::string inside = place == ToolPlace::kBeforeFirstPrompt ? "{{ listing }}" : "";
    switch (chat_.system_place) {
      case SystemPlace::kOwnTurn:
        jinja += when(wanted, framed);
        break;
      case SystemPlace::kOwnTurnAlways:
        jinja += framed;
        break;
      case SystemPlace::kFirstPrompt:
      case SystemPlace::kLastPrompt:
        inside = when(joined_ ? "system or has_system" : wanted, framed);
        break;
      case SystemPlace::kNowhere:
        break;
    }
    return jinja + "{% set inline_text %}" + inside + "{% endset %}";
  }

  // The answer's header is printed with the answer, or as the generation prompt.
  std::string without_header(const Slots& slots) const {
    std::string text = flat(slots);
    if (text.ends_with(chat_.answer_header)) text.resize(text.size() - chat_.answer_header.size());
    return text;
  }

  std::string user() const {
    const char* place = chat_.system_place == SystemPlace::kLastPrompt ? "loop.revindex <= 2" : "loop.first";
    return jinja_pattern(without_header(chat_.user), when(place, "{{ inline_text }}") + "{{ content }}");
  }

  // Consecutive results share one frame.
  std::string observation() const {
    const std::string frame = without_header(chat_.observation);
    const std::size_t message = frame.find("{x}");
    return std::string("{% if not loop.first and loop.previtem.role") + kIsResult + " %}" +
           jinja_print(chat_.between_results) + "{% else %}" + jinja_pattern(frame.substr(0, message), "") +
           (chat_.quotes_results ? "{% endif %}{{ content | tojson }}" : "{% endif %}{{ content }}") +
           when(std::string("loop.last or not (loop.nextitem.role") + kIsResult + ")",
                jinja_pattern(frame.substr(message + 3), "{{ content }}"));
  }

  // Changes `content` as the encoder changes an answer, and prints any thought that goes before it.
  std::string thoughts() const {
    if (chat_.thinking == Thinking::kNone) return "";
    const std::string current =
        earlier_answers(chat_, settings_) == EarlierAnswers::kLikeTheLast ? "true" : "loop.last";
    const ThoughtWords& words = chat_.thought;
    std::string empty = jinja_print(words.empty);
    if (joined_) {
      std::string jinja;
      if (loses_thoughts()) {
        jinja = when("not loop.last",
                     worded("{% set content = content.split($END)[-1] | trim %}") + jinja_print(words.removed));
      }
      if (chat_.thinking != Thinking::kHybrid) return jinja;
      std::string lacks = current + worded(" and not content.startswith($START)");
      if (!words.empty.starts_with(words.open_mark())) {
        lacks += " and not content.startswith(" + jinja_literal(words.empty) + ")";
      }
      if (chat_.trims_before_calls) {
        empty = "{% if content or not message.tool_calls %}" + empty + "{% else %}" + jinja_print(trim(words.empty)) +
                "{% endif %}";
      }
      return jinja + when(lacks, empty);
    }
    const std::string remove = R"({% set content = without_thoughts(content).lstrip('\n') %})";
    return (!settings_.enable_thinking ? remove
            : loses_thoughts()         ? when("not loop.last", remove)
                                       : "") +
           when(current + worded(" and $START not in content and $END not in content"), empty);
  }

  std::string short_header() const {
    const std::string& header = chat_.answer_header;
    return jinja_print(std::string_view(header).substr(0, header.size() - (chat_.trims_answer_header ? 1 : 0)));
  }

  std::string assistant() const {
    std::string jinja = short_header() + worded(kThoughtIntoContent);
    if (chat_.trims_answer_header) {
      jinja += when("(content or not message.tool_calls) and '<|observation|>' not in content", jinja_print("\n"));
    }
    if (chat_.trims_answers) jinja += R"({% set content = content.strip('\n') %})";
    if (chat_.trims_messages) jinja += worded(kTrimmedAnswer);
    if (chat_.trims_before_calls) jinja += when("message.tool_calls", "{% set content = content | trim %}");
    if (!chat_.channel_mark.empty()) {
      jinja +=
          when("not content.startswith(" + jinja_literal(chat_.channel_mark) + ")", jinja_print(chat_.default_channel));
    }
    jinja += thoughts();
    jinja += "{% set calls %}" + when("message.tool_calls", spell_calls_jinja(chat_.tool_style)) + "{% endset %}";
    jinja += chat_.trims_before_calls ? "{% if calls and not content %}"
                                      : worded("{% if calls and not content.split($END)[-1] | trim %}");
    jinja += jinja_pattern(flat(chat_.call), "{{ content }}{{ calls }}");
    const std::string beside = when("calls", jinja_print(chat_.before_calls) + "{{ calls }}");
    jinja += "{% else %}" + jinja_pattern(flat(chat_.assistant), "{{ content }}" + beside) + "{% endif %}";
    jinja += "{% set state.round = state.round + 1 %}";
    if (chat_.efficient_eos) jinja += when("loop.last", jinja_print(eos_));
    if (!joined_ || !chat_.closing.empty()) return jinja;
    std::string ends = "loop.last and not (content ~ calls).endswith(" + jinja_literal(eos_) + ")";
    for (const std::string& stop : chat_.stops)
      ends += " and not (content ~ calls).endswith(" + jinja_literal(stop) + ")";
    return jinja + when(ends, jinja_print(flat(chat_.suffix)));
  }

  std::string ending() const {
    if (chat_.answers_itself) {
      const std::string open = when("turns[-1].role != 'assistant'", jinja_print(flat(chat_.suffix)));
      return chat_.closing.empty() ? open : jinja_print(flat(chat_.closing));
    }
    std::string prompt = short_header();
    if (settings_.traits().gives_vector) {
      prompt += jinja_print(chat_.open_answer);
    } else if (chat_.thinking == Thinking::kHybrid) {
      const bool always = !joined_ && !settings_.enable_thinking;
      prompt += when(always ? "true" : "enable_thinking is defined and not enable_thinking",
                     jinja_print(chat_.thought.empty));
    }
    const std::string closing = jinja_print(flat(chat_.closing));
    return when("add_generation_prompt", prompt) +
           (settings_.traits().gives_vector ? closing : when("not add_generation_prompt", closing));
  }

  std::string one_prefix() const {
    const std::string markers = jinja_print(flat(chat_.assistant));
    const std::string text = "{{ message.content or '' }}";
    const std::string answer =
        "{% set content = message.content or '' %}" + worded(kThoughtIntoContent) + "{{ content }}" +
        when("message.tool_calls",
             when("message.content", jinja_print(chat_.before_calls)) + spell_calls_jinja(chat_.tool_style));
    std::string jinja = "{% for message in turns %}{% if message.role != 'assistant' %}";
    jinja +=
        "{% if turns | length > 2 %}" + jinja_pattern(flat(chat_.user), text) + "{% else %}" + text + "{% endif %}";
    jinja += "{% elif loop.last %}" + markers + answer + jinja_print(flat(chat_.suffix));
    jinja += "{% else %}" + answer + jinja_print(flat(chat_.separator)) + "{% set state.round = state.round + 1 %}";
    return jinja + "{% endif %}{% endfor %}" + when("add_generation_prompt", markers);
  }

  const ChatTemplate& chat_;
  const DataSettings& settings_;
  const std::string& eos_;
  bool joined_;
};

// These two take something off the front of `jinja`, if it is there.

bool take(std::string_view& jinja, std::string_view start) {
  if (!jinja.starts_with(start)) return false;
  jinja.remove_prefix(start.size());
  return true;
}

bool take_literal(std::string_view& jinja, std::string& value) {
  if (!take(jinja, "'")) return false;
  for (std::size_t end = 0; end < jinja.size(); end += jinja[end] == '\\' ? 2 : 1) {
    if (jinja[end] != '\'') continue;
    value = jinja_unescape(jinja.substr(0, end));
    jinja.remove_prefix(end + 1);
    return true;
  }
  return false;
}

}  // namespace

std::string make_jinja(const ChatTemplate& chat, const DataSettings& settings, const std::string& eos,
                       const std::optional<ImageWords>& images) {
  return JinjaWriter(chat, settings, eos).write(images);
}

std::optional<JinjaOrigin> read_jinja_origin(std::string_view jinja) {
  if (!take(jinja, kMark)) return std::nullopt;
  const auto* const rules =
      std::ranges::find_if(kAllDataRules, [&](const DataRules& one) { return take(jinja, one.name); });
  if (rules == kAllDataRules.end() || !take(jinja, kAfterRules)) return std::nullopt;
  JinjaOrigin origin{*rules, std::string(jinja.substr(0, jinja.find(kAfterName)))};
  jinja.remove_prefix(origin.name.size());
  if (!take(jinja, kAfterName) || !take_literal(jinja, origin.default_system)) return std::nullopt;
  if (jinja.starts_with(kBeforePart)) {
    CustomTemplate& custom = origin.custom.emplace();
    for (const auto part : kCustomParts) {
      if (!take(jinja, kBeforePart) || !take_literal(jinja, custom.*part)) return std::nullopt;
    }
  }
  take(jinja, " %}");
  origin.enable_thinking = !take(jinja, kNoThinking);
  origin.mask_history = take(jinja, kLastAnswerOnly);
  return origin;
}

std::string jinja_literal(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string literal = "'";
  for (const char letter : text) {
    if (letter == '\n') {
      literal += "\\n";
    } else if (letter == '\\' || letter == '\'') {
      literal += {'\\', letter};
    } else if (static_cast<unsigned char>(letter) < 0x20) {
      literal += {'\\', 'x', kDigits[letter / 16], kDigits[letter % 16]};
    } else {
      literal += letter;
    }
  }
  return literal + "'";
}

std::string jinja_unescape(std::string_view text) {
  constexpr std::string_view kEscapes = "nt\\'\"";
  constexpr std::string_view kMeanings = "\n\t\\'\"";
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view next = text[at] == '\\' ? text.substr(at + 1, 3) : "";
    const std::size_t escape = next.empty() ? std::string_view::npos : kEscapes.find(next.front());
    unsigned code = 0;
    if (escape != std::string_view::npos) {
      plain += kMeanings[escape];
      at += 1;
    } else if (next.size() == 3 && next.front() == 'x' &&
               std::from_chars(&next[1], &next[1] + 2, code, 16).ptr == &next[1] + 2 && code < 0x80) {
      plain += static_cast<char>(code);
      at += 3;
    } else {
      plain += text[at];
    }
  }
  return plain;
}

std::string jinja_print(std::string_view text) { return text.empty() ? "" : "{{ " + jinja_literal(text) + " }}"; }

std::string jinja_pattern(std::string_view pattern, std::string_view message) {
  const std::array<std::pair<std::string_view, std::string_view>, 5> placeholders = {
      {{"{x}", message},
       {"{round0}", "{{ state.round }}"},
       {"{round1}", "{{ state.round + 1 }}"},
       {"{iso_date}", "{{ strftime_now('%Y-%m-%d') }}"},
       {"{date}", "{{ strftime_now('%d %b %Y') }}"}}};
  std::string jinja;
  std::size_t begin = 0;
  for (std::size_t at = 0; (at = pattern.find('{', at)) != std::string_view::npos; ++at) {
    for (const auto& [placeholder, code] : placeholders) {
      if (!pattern.substr(at).starts_with(placeholder)) continue;
      jinja.append(jinja_print(pattern.substr(begin, at - begin))).append(code);
      begin = at + placeholder.size();
    }
  }
  return jinja + jinja_print(pattern.substr(begin));
}

}  // namespace shardfit
