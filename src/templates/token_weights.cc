#include "templates/token_weights.h"

#include <algorithm>
#include <span>

#include "base/text.h"

namespace shardfit {
namespace {

using WeightedTexts = std::vector<WeightedText>;

// A word that opens a part of an agent's answer, which lasts until the next.
struct Keyword {
  std::string_view word;
  float weight;
  float of_part;
};

constexpr Keyword kReactWords[] = {
    {"Action:", 2, 2}, {"Action Input:", 2, 2}, {"Thought:", 1, 1}, {"Final Answer:", 1, 1}, {"Observation:", 2, 0}};
constexpr Keyword kAlphaUmiWords[] = {{"Action:", 2, 2},       {"Action Input:", 2, 2}, {"Thought:", 1, 1},
                                      {"Final Answer:", 1, 1}, {"Observation:", 2, 0},  {"Next:", 2, 2}};
constexpr Keyword kQwenWords[] = {{"✿FUNCTION✿:", 2, 2}, {"✿ARGS✿:", 2, 2}, {"✿RETURN✿:", 1, 1}, {"✿RESULT✿:", 2, 0}};
constexpr Keyword kAgentFlanWords[] = {{"Name:", 1, 3},        {"Action:", 1, 3},       {"ACTION:", 1, 3},
                                       {"Tool:", 1, 3},        {"Command", 1, 3},       {"Arguments:", 1, 3},
                                       {"action input", 1, 3}, {"ACTION_INPUT:", 1, 3}, {"Action Input:", 1, 3},
                                       {"Thought:", 1, 1},     {"Final Answer:", 1, 1}, {"Observation:", 2, 0}};
constexpr std::string_view kAgentFlanQuestions[] = {"What is the tool you want to use",
                                                    "What are the required parameter names", "What is the value of"};

WeightedTexts by_keywords(std::string_view text, std::span<const Keyword> keywords) {
  WeightedTexts pieces;
  std::size_t begin = 0;
  float weight = 1;
  for (std::size_t at = 0; at < text.size();) {
    const auto found =
        std::ranges::find_if(keywords, [&](const Keyword& key) { return text.substr(at).starts_with(key.word); });
    if (found == keywords.end()) {
      ++at;
      continue;
    }
    pieces.push_back({text.substr(begin, at - begin), weight});
    pieces.push_back({text.substr(at, found->word.size()), found->weight});
    begin = at += found->word.size();
    weight = found->of_part;
  }
  pieces.push_back({text.substr(begin), weight});
  return pieces;
}

WeightedTexts by_tool_calls(std::string_view text) {
  constexpr std::string_view kOpen = "<tool_call>";
  constexpr std::string_view kClose = "</tool_call>";
  WeightedTexts pieces;
  for (std::size_t open = 0; (open = text.find(kOpen)) != std::string_view::npos;) {
    const std::size_t close = text.find(kClose, open + kOpen.size() + 1);
    if (close == std::string_view::npos) break;
    pieces.push_back({text.substr(0, open), 1});
    pieces.push_back({text.substr(open, close + kClose.size() - open), 2});
    text.remove_prefix(close + kClose.size());
  }
  pieces.push_back({text, 1});
  return pieces;
}

WeightedTexts apply_weight_rule(std::string_view rule, std::string_view text, std::string_view prompt) {
  if (rule == "hermes") return by_tool_calls(text);
  if (rule == "react") return by_keywords(text, kReactWords);
  if (rule == "qwen") return by_keywords(text, kQwenWords);
  if (rule == "alpha_umi") return by_keywords(text, kAlphaUmiWords);
  if (rule == "agentflan") {
    const auto is_asked = [prompt](std::string_view question) { return contains(prompt, question); };
    return std::ranges::any_of(kAgentFlanQuestions, is_asked) ? WeightedTexts{{text, 3}}
                                                              : by_keywords(text, kAgentFlanWords);
  }
  // ignore_think_prefix
  const std::string_view opening = text.starts_with("<think>\n") ? "<think>\n"
                                   : text.starts_with("<think>") ? "<think>"
                                                                 : "";
  return {{text.substr(0, opening.size()), 0}, {text.substr(opening.size()), 1}};
}

}  // namespace

std::vector<WeightedText> weigh_text(const std::vector<std::string>& rules, std::string_view text,
                                     std::string_view prompt) {
  WeightedTexts pieces{{text, 1}};
  for (const std::string& rule : rules) {
    WeightedTexts finer;
    for (const WeightedText& piece : pieces) {
      for (const WeightedText& part : apply_weight_rule(rule, piece.text, prompt)) {
        finer.push_back({part.text, part.weight * piece.weight});
      }
    }
    pieces = std::move(finer);
  }
  std::erase_if(pieces, [](const WeightedText& piece) { return piece.text.empty(); });
  return pieces;
}

}  // namespace shardfit
