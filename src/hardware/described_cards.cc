#include "hardware/described_cards.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

[[noreturn]] void refuse_gpus(std::string_view item, std::string_view problem) {
  std::vector<std::string> names;
  for (const Card& card : known_cards()) names.emplace_back(card.name);
  throw UserError(fmt::format(
      "--gpus: {} {}. Write one node's cards as in 8xH200, 4x24GiB or 15GiB,15GiB,12GiB. The known cards are {}.",
      in_quotes(item), problem, join(names)));
}

std::optional<DescribedCard> describe_card(std::string_view name) {
  const Card* card = find_card(name);
  if (card == nullptr) card = find_card(std::string(name) + "GB");  // "A100-80"
  if (card != nullptr) return DescribedCard{std::string(card->name), card, card->memory};
  if (const std::optional<Bytes> size = parse_bytes(name); size && *size >= mib(1)) {
    return DescribedCard{"GPU", &nearest_card("", *size), *size};
  }
  const std::optional<Card> resized = find_resized_card(name);
  if (!resized) return std::nullopt;
  return DescribedCard{fmt::format("{} with {} GB", resized->name, resized->nominal_gb), find_card(resized->name),
                       resized->memory};
}

struct CountedName {
  int64_t count;
  std::string_view name;
};

// The ways to read an item. Names have digits, spaces and an X too, so only the name tells which is meant.
std::vector<CountedName> readings_of(std::string_view item) {
  std::vector<CountedName> readings = {{1, item}};
  const auto add = [&](std::size_t at, bool count_leads) {
    if (at == std::string_view::npos) return;
    const std::string_view before = trim(item.substr(0, at));
    const std::string_view after = trim(item.substr(at + 1));
    if (const std::optional<int64_t> count = parse_integer(count_leads ? before : after)) {
      readings.push_back({*count, count_leads ? after : before});
    }
  };
  add(item.find_first_of("xX*"), /*count_leads=*/true);
  add(item.find_last_of("xX*"), /*count_leads=*/false);
  if (item.find(' ') <= 2) add(item.find(' '), /*count_leads=*/true);  // "4090 16GB" is one card.
  return readings;
}

void add_cards(std::string_view item, std::vector<DescribedCard>& cards) {
  for (const CountedName& reading : readings_of(item)) {
    const std::optional<DescribedCard> card = describe_card(reading.name);
    if (!card) continue;
    if (reading.count < 1 || reading.count > kMostLocalRanks - std::ssize(cards)) {
      refuse_gpus(item, fmt::format("is out of range: a node has 1 to {} cards", with_commas(kMostLocalRanks)));
    }
    cards.insert(cards.end(), reading.count, *card);
    return;
  }
  if (item.size() == 1 && parse_integer(item)) {
    throw UserError(
        "--gpus: give the names or sizes of cards, as in 2xRTX4090 or 2x24GiB. To plan for this machine's own, leave "
        "it out, and choose them with --nproc or CUDA_VISIBLE_DEVICES.");
  }
  refuse_gpus(item, "is neither a known card nor a size with its unit. Give any other NVIDIA card by its memory");
}

}  // namespace

std::vector<DescribedCard> parse_gpus(std::string text) {
  constexpr std::string_view kTimes = "×";
  for (std::size_t at = 0; (at = text.find(kTimes, at)) != std::string::npos;) text.replace(at, kTimes.size(), "x");
  std::ranges::replace(text, '+', ',');
  std::vector<DescribedCard> cards;
  for (const std::string& item : split_list(text)) add_cards(item, cards);
  if (cards.empty()) refuse_gpus(text, "names no card");
  return cards;
}

}  // namespace shardfit
