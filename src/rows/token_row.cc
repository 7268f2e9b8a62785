#include "rows/token_row.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/row_fields.h"

namespace shardfit {
namespace {

constexpr int32_t kIgnoredLabel = -100;

using Numbers = std::vector<int32_t>;

// Empty if the row has no such field.
Numbers numbers_in(const Json& row, std::string_view name, bool may_be_ignored = false) {
  if (is_blank(field(row, name))) return {};
  Json parsed;
  const Json* list = &required_list(row, name, parsed);
  if (list->size() == 1 && list->front().is_array()) list = &list->front();  // A tokenizer's batch of one.
  Numbers numbers;
  numbers.reserve(list->size());
  for (const Json& item : *list) {
    const double value = number_of(item).value_or(-1);
    const bool fits = value >= 0 && value <= std::numeric_limits<int32_t>::max() && value == std::floor(value);
    if (!fits && !(may_be_ignored && value == kIgnoredLabel)) {
      throw BadRow(fmt::format("{} has something else than whole numbers from 0 up{}", in_quotes(name),
                               may_be_ignored ? ", and -100" : ""));
    }
    numbers.push_back(static_cast<int32_t>(value));
  }
  return numbers;
}

Numbers one_for_each_token(const Json& row, std::string_view name, std::size_t tokens) {
  Numbers numbers = numbers_in(row, name, /*may_be_ignored=*/name == "labels");
  if (!numbers.empty() && numbers.size() != tokens) {
    throw BadRow(fmt::format(R"({} is not as long as "input_ids")", in_quotes(name)));
  }
  return numbers;
}

Numbers labels_of(const Json& row, const Numbers& ids) {
  Numbers labels = one_for_each_token(row, "labels", ids.size());
  if (labels.empty()) labels = ids;
  for (const char* name : {"completion_mask", "assistant_masks", "loss_mask"}) {
    const Numbers mask = one_for_each_token(row, name, ids.size());
    for (std::size_t at = 0; at < mask.size(); ++at) labels[at] = mask[at] == 0 ? kIgnoredLabel : labels[at];
  }
  // Some templates label a prompt's first token with the end of the answer before it, so a few may differ.
  int64_t lead = 0;
  for (std::size_t at = 0; at < ids.size(); ++at)
    lead += labels[at] == kIgnoredLabel ? 0 : labels[at] == ids[at] ? 1 : -1;
  if (lead < 0) throw BadRow(R"(most of its "labels" are not its "input_ids"; they must not be shifted)");
  return labels;
}

// For each token, whether a sequence of the pack starts there.
std::vector<bool> starts_of(const Json& row, const Numbers& attention, std::size_t tokens) {
  std::vector<bool> starts(tokens);
  const Numbers positions = one_for_each_token(row, "position_ids", tokens);
  for (std::size_t at = 1; at < tokens; ++at) {
    starts[at] =
        (!attention.empty() && attention[at] != attention[at - 1]) || (!positions.empty() && positions[at] == 0);
  }
  std::size_t end = 0;
  for (const int32_t length : numbers_in(row, "seq_lengths")) {
    if (end < tokens) starts[end] = true;
    end += length;
  }
  if (end > tokens) throw BadRow(R"(its "seq_lengths" add up to more than its "input_ids")");
  return starts;
}

constexpr std::size_t kProbeBytes = 12;  // More than a role's name has, and than two texts share by chance.

void gather_probed_texts(const Json& value, std::vector<std::string_view>& texts) {
  if (value.is_structured()) {
    for (const Json& item : value) gather_probed_texts(item, texts);
  } else if (value.is_string()) {
    const std::string_view text = trim(value.get_ref<const std::string&>());
    if (text.size() >= kProbeBytes) texts.push_back(text);
  }
}

// Either may have been cut, or put into a template.
bool has_part_of(std::string_view text, std::string_view other) {
  if (other.size() < kProbeBytes) return false;
  const std::size_t last = other.size() - kProbeBytes;
  return contains(text, other.substr(0, kProbeBytes)) || contains(text, other.substr(last / 2, kProbeBytes)) ||
         contains(text, other.substr(last));
}

}  // namespace

bool contradicts_text(const Json& row, const std::function<std::string()>& decoded) {
  std::vector<std::string_view> texts;
  for (const char* name : {"messages", "conversations", "text", "prompt", "completion", "instruction", "output",
                           "query", "response", "question", "answer"}) {
    gather_probed_texts(field(row, name), texts);
  }
  if (texts.empty()) return false;
  const std::string spelled = decoded();
  return std::ranges::none_of(
      texts, [&](std::string_view text) { return has_part_of(spelled, text) || has_part_of(text, spelled); });
}

bool holds_tokens(const Json& row, const DataSource& source) {
  if (field(row, "input_ids").is_null()) return false;
  const Columns& columns = source.columns;
  return source.formatting == Formatting::kDetected
             ? !is_blank(field(row, "input_ids"))
             : field(row, columns.prompt).is_null() && field(row, columns.messages).is_null();
}

std::vector<TokenSequence> read_token_row(const Json& row) {
  refuse_media(row);
  const Numbers ids = numbers_in(row, "input_ids");
  const Numbers labels = labels_of(row, ids);
  const Numbers attention = one_for_each_token(row, "attention_mask", ids.size());
  const std::vector<bool> starts = starts_of(row, attention, ids.size());
  std::vector<TokenSequence> sequences;
  for (std::size_t at = 0; at < ids.size(); ++at) {
    if (!attention.empty() && attention[at] == 0) continue;
    if (sequences.empty() || starts[at]) sequences.emplace_back();
    sequences.back().ids.push_back(ids[at]);
    sequences.back().labels.push_back(labels[at]);
  }
  if (sequences.empty()) throw BadRow("it has no tokens");
  return sequences;
}

}  // namespace shardfit
