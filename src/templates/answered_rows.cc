#include "templates/answered_rows.h"

#include <algorithm>

#include "templates/image_cuts.h"

namespace shardfit {
namespace {

int64_t prompt_size(const EncodedRow& row) {
  return std::ranges::find_if(row.labels, [](int32_t label) { return label != kNoLabel; }) - row.labels.begin();
}

// The tokens before the first image that the other row does not have in the same place.
int64_t before_other_images(const EncodedRow& first, const EncodedRow& second) {
  const auto is_same = [](const RowImage& a, const RowImage& b) {
    return a.record.place == b.record.place && a.record.facts.digest == b.record.facts.digest;
  };
  const auto other = std::ranges::mismatch(first.images, second.images, is_same).in1;
  return other == first.images.end() ? std::ssize(first.ids) : other->record.place.first_token;
}

}  // namespace

void append_tokens(EncodedRow& to, const EncodedRow& from, int64_t begin, int64_t end) {
  end = std::min(end, std::ssize(from.ids));
  for (const RowImage& image : from.images) {
    const int64_t at = image.record.place.first_token;
    if (at < begin || at >= end) continue;
    to.images.emplace_back(image).record.place.first_token = static_cast<int32_t>(std::ssize(to.ids) + at - begin);
  }
  if (!from.weights.empty() || !to.weights.empty()) {
    to.weights.resize(to.ids.size(), 1);
    for (int64_t at = begin; at < end; ++at) to.weights.push_back(from.weights.empty() ? 1 : from.weights[at]);
  }
  to.ids.insert(to.ids.end(), from.ids.begin() + begin, from.ids.begin() + end);
  to.labels.insert(to.labels.end(), from.labels.begin() + begin, from.labels.begin() + end);
}

TurnSizes share_room(TurnSizes whole, int64_t room) {
  auto [prompt, answer] = whole;
  if (prompt + answer < room) return whole;
  if (2 * answer >= room && answer > 0) {
    const double share = static_cast<double>(answer) / static_cast<double>(prompt + answer);
    answer = std::min(answer, 2 * prompt < room ? room - prompt : static_cast<int64_t>(room * share));
  }
  return {std::min(prompt, room - answer), answer};
}

void cut_alike(std::span<EncodedRow> rows, int64_t room) {
  const auto has_images = [](const EncodedRow& row) { return !row.images.empty(); };
  if (std::ranges::any_of(rows, has_images)) return cut_text_alike(rows, room);
  TurnSizes longest;
  for (const EncodedRow& row : rows) {
    const int64_t prompt = prompt_size(row);
    longest = {std::max(longest.prompt, prompt), std::max(longest.answer, std::ssize(row.ids) - prompt)};
  }
  TurnSizes kept = share_room(longest, room);
  if (kept.answer == 0) kept = {kept.prompt - 1, 1};
  if (kept.prompt == 0) kept = {1, kept.answer - 1};  // Nothing predicts a row's first token.
  for (EncodedRow& row : rows) {
    const int64_t prompt = prompt_size(row);
    EncodedRow cut{.remarks = std::move(row.remarks)};
    append_tokens(cut, row, 0, std::min(prompt, kept.prompt));
    append_tokens(cut, row, prompt, prompt + kept.answer);
    cut.cut = row.cut || cut.ids.size() < row.ids.size();
    row = std::move(cut);
  }
}

EncodedRow mismatched_row(const EncodedRow& prompted, const EncodedRow& answered, int64_t room) {
  EncodedRow row;
  append_tokens(row, prompted, 0, prompt_size(prompted));
  append_tokens(row, answered, prompt_size(answered), std::ssize(answered.ids));
  cut_alike({&row, 1}, room);
  return row;
}

// The last token before the answers is not shared, so that no token is scored twice.
EncodedRow forked_row(EncodedRow first, const EncodedRow& second, bool shares_start) {
  const int64_t alike = std::ranges::mismatch(first.ids, second.ids).in1 - first.ids.begin();
  const int64_t shared =
      std::min({alike, before_other_images(first, second), prompt_size(first), prompt_size(second)}) - 1;
  first.fork = {.shared = shares_start ? static_cast<int32_t>(std::max<int64_t>(shared, 0)) : 0,
                .second = static_cast<int32_t>(first.ids.size())};
  append_tokens(first, second, first.fork.shared, std::ssize(second.ids));
  first.labels[first.fork.second] = kNoLabel;
  first.cut |= second.cut;
  return first;
}

}  // namespace shardfit
