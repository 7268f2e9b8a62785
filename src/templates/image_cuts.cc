#include "templates/image_cuts.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "templates/answered_rows.h"

namespace shardfit {
namespace {

// Chooses the tokens of a row that stay.
class TokenChoice {
 public:
  explicit TokenChoice(EncodedRow& row) : row_(row), of_image_(row.ids.size()), kept_(row.ids.size()) {
    for (const RowImage& image : row.images) {
      std::fill_n(of_image_.begin() + image.record.place.first_token - 1, image.record.tokens + 2, true);
    }
  }

  int64_t size() const { return std::ssize(kept_); }
  int64_t images_in(int64_t begin, int64_t end) const {
    return std::count(of_image_.begin() + begin, of_image_.begin() + end, true);
  }

  // The first token from `at` on that is learned, or that is not.
  int64_t next(int64_t at, bool learned) const {
    while (at < size() && (row_.labels[at] != kNoLabel && !of_image_[at]) != learned) ++at;
    return at;
  }

  // The images there, and the first or the last `text` tokens beside them.
  void keep(int64_t begin, int64_t end, int64_t text, bool keeps_end = false) {
    for (int64_t step = 0; step < end - begin; ++step) {
      const int64_t at = keeps_end ? end - 1 - step : begin + step;
      kept_[at] = of_image_[at] || text-- > 0;
    }
  }

  void apply() {
    EncodedRow cut{.remarks = std::move(row_.remarks)};
    for (int64_t begin = 0, end = 0; begin < size(); begin = end) {
      while (end < size() && kept_[end] == kept_[begin]) ++end;
      if (kept_[begin]) append_tokens(cut, row_, begin, end);
    }
    cut.cut = row_.cut || std::ssize(cut.ids) < size();
    if (!cut.labels.empty()) cut.labels.front() = kNoLabel;
    row_ = std::move(cut);
  }

 private:
  EncodedRow& row_;
  std::vector<bool> of_image_;
  std::vector<bool> kept_;
};

constexpr int64_t kLeastText = 2;  // A token of the prompt, and one of the answer.

[[noreturn]] void refuse_room(int64_t room) {
  throw BadRow(fmt::format("its images leave no room for text in {}; raise the cutoff, or allow fewer pixels",
                           counted(room, "token")));
}

// How much text of the prompt before `answer`, and of the answer, stays in `room`. Negative if the images fill that.
TurnSizes share_beside_images(const TokenChoice& choice, int64_t begin, int64_t answer, int64_t end, int64_t room) {
  const int64_t images = choice.images_in(begin, answer);
  const TurnSizes usual = share_room({answer - begin, end - answer}, room);
  if (choice.images_in(begin, begin + usual.prompt) == images) return {usual.prompt - images, usual.answer};
  if (room - images < kLeastText) return {-1, -1};
  return share_room({answer - begin - images, end - answer}, room - images);
}

}  // namespace

void cut_text(EncodedRow& row, int64_t room, bool keeps_end) {
  TokenChoice choice(row);
  const int64_t text = room - choice.images_in(0, choice.size());
  if (text < kLeastText) refuse_room(room);
  choice.keep(0, choice.size(), text, keeps_end);
  choice.apply();
}

void cut_text_of_turns(EncodedRow& row, int64_t room) {
  TokenChoice choice(row);
  for (int64_t begin = 0, end = 0, left = room; begin < choice.size() && left > 0; begin = end) {
    const int64_t answer = choice.next(begin, /*learned=*/true);
    end = choice.next(answer, /*learned=*/false);
    const TurnSizes kept = share_beside_images(choice, begin, answer, end, left);
    if (kept.answer < 0 && begin == 0) refuse_room(room);
    if (kept.answer <= 0) break;
    choice.keep(begin, answer, kept.prompt);
    choice.keep(answer, end, kept.answer);
    left -= choice.images_in(begin, answer) + kept.prompt + kept.answer;
  }
  choice.apply();
}

void cut_text_alike(std::span<EncodedRow> rows, int64_t room) {
  if (std::ranges::all_of(rows, [room](const EncodedRow& row) { return std::ssize(row.ids) <= room; })) return;
  std::vector<TokenChoice> choices(rows.begin(), rows.end());
  TurnSizes longest;  // Of the text.
  int64_t images = 0;
  for (const TokenChoice& choice : choices) {
    const int64_t answer = choice.next(0, /*learned=*/true);
    longest = {std::max(longest.prompt, answer - choice.images_in(0, answer)),
               std::max(longest.answer, choice.size() - answer - choice.images_in(answer, choice.size()))};
    images = std::max(images, choice.images_in(0, choice.size()));
  }
  if (room - images < kLeastText) refuse_room(room);
  TurnSizes kept = share_room(longest, room - images);
  if (kept.answer == 0) kept = {kept.prompt - 1, 1};
  for (TokenChoice& choice : choices) {
    const int64_t answer = choice.next(0, /*learned=*/true);
    choice.keep(0, answer, kept.prompt);
    choice.keep(answer, choice.size(), kept.answer);
    choice.apply();
  }
}

}  // namespace shardfit
