#include "hardware/cards.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <optional>
#include <string>

#include "base/text.h"

namespace shardfit {
namespace {

// For a card of which no figure from CUDA was found: its nominal size, less a little more than the 250 to 580 MiB
// that the other GeForce cards lack of theirs.
constexpr Bytes derived(int nominal_gb) { return gib(nominal_gb) - mib(600); }

// A card's name, without what does not tell cards apart.
struct CardName {
  std::vector<std::string> words;  // {"4060", "ti"}
  std::optional<int64_t> gb;

  std::string model() const { return join(words, ""); }
};

CardName read_card_name(std::string_view name) {
  constexpr std::array<std::string_view, 11> kFiller = {
      "nvidia", "geforce", "tesla", "generation", "blackwell", "workstation", "server", "edition", "max", "q", ""};
  std::string text = lower(name);
  std::ranges::replace_if(
      text, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');

  CardName result;
  for (std::string& word : split_list(text, ' ')) {
    if (word.starts_with("rtx")) word.erase(0, 3);
    const std::size_t unit = std::min(word.find_first_not_of("0123456789"), word.size());
    if (const std::string rest = word.substr(unit); unit > 0 && (rest == "g" || rest == "gb" || rest == "gib")) {
      result.gb = parse_integer(word.substr(0, unit)).value_or(0);
    } else if (unit > 0 && rest == "s") {
      result.words.insert(result.words.end(), {word.substr(0, unit), "super"});
    } else if (std::ranges::count(kFiller, word) == 0 && !word.starts_with("sxm") && !word.starts_with("hbm")) {
      result.words.push_back(word);
    }
  }
  if (result.model() == "6000pro") result.words = {"pro", "6000"};
  return result;
}

// Its sizes, the smallest first.
std::vector<const Card*> cards_of_model(const std::string& model) {
  static const auto by_model = [] {
    std::map<std::string, std::vector<const Card*>> cards;
    for (const Card& card : known_cards()) cards[read_card_name(card.name).model()].push_back(&card);
    return cards;
  }();
  const auto found = by_model.find(model);
  return found == by_model.end() ? std::vector<const Card*>() : found->second;
}

}  // namespace

const std::vector<Card>& known_cards() {
  // NOT MEASURED. Memory is the total that CUDA reported on Linux in public logs of PyTorch and llama.cpp, unless the
  // line says otherwise; it varies by some 100 MiB with the driver. The rates are those of data sheets, for the SXM
  // form where the name has no other. A GeForce card's 16-bit rate is derived: twice its fp32 rate, and four times in
  // the 20 series. Within a model, the smallest comes first.
  static const std::vector<Card> cards = {
      {"T4", 16, mib(14912), 75, 8.1, 65, 320, 0, 16},
      {"V100-16GB", 16, mib(16160), 70, 15.7, 125, 900, 150, 16},
      {"V100-32GB", 32, mib(32494), 70, 15.7, 125, 900, 150, 16},
      {"A10", 24, mib(22587), 86, 31.2, 125, 600, 0, 32},  // The A10G's memory.
      {"A10G", 24, mib(22587), 86, 35, 70, 600, 0, 32},
      {"A30", 24, derived(24), 80, 10.3, 165, 933, 0, 32},
      {"A40", 48, mib(45416), 86, 37.4, 149.7, 696, 0, 32},
      {"A100-40GB", 40, mib(40326), 80, 19.5, 312, 1555, 300, 32},
      {"A100-80GB", 80, mib(81151), 80, 19.5, 312, 2039, 300, 32},
      {"A100-PCIe-40GB", 40, mib(40326), 80, 19.5, 312, 1555, 0, 32},
      {"A100-PCIe-80GB", 80, mib(81151), 80, 19.5, 312, 1935, 0, 32},  // The SXM form's memory.
      {"A800", 80, mib(81151), 80, 19.5, 312, 2039, 200, 32},          // An A100 with less NVLink, and its memory.
      {"A800-PCIe", 80, mib(81151), 80, 19.5, 312, 1935, 0, 32},
      {"L4", 24, mib(22565), 89, 30.3, 121, 300, 0, 32},
      {"L20", 48, mib(45416), 89, 59.8, 119.5, 864, 0, 32},  // The A40's memory, as is the L40's.
      {"L40", 48, mib(45416), 89, 90.5, 181, 864, 0, 32},    // The A40's memory: both have 48 GB less ECC.
      {"L40S", 48, mib(45467), 89, 91.6, 362, 864, 0, 32},
      {"H20", 96, mib(97285), 90, 44, 148, 4000, 450, 64},
      {"H100-80GB", 80, mib(81079), 90, 67, 989, 3350, 450, 64},
      {"H100-PCIe", 80, mib(81079), 90, 51, 756, 2000, 0, 64},  // The SXM form's memory.
      {"H100-NVL", 94, mib(95248), 90, 60, 835, 3900, 0, 64},   // Its NVLink joins only pairs.
      {"H800", 80, mib(81079), 90, 67, 989, 3350, 200, 64},     // An H100 with less NVLink, and its memory.
      {"H800-PCIe", 80, mib(81079), 90, 51, 756, 2000, 0, 64},
      {"H200", 141, mib(143052), 90, 67, 989, 4800, 450, 64},
      {"B200", 180, mib(182620), 100, 75, 2250, 7700, 900, 64},

      {"RTX-A4000", 16, derived(16), 86, 19.2, 76.7, 448, 0, 32},
      {"RTX-A4500", 20, derived(20), 86, 23.7, 94.6, 640, 0, 32},
      {"RTX-A5000", 24, derived(24), 86, 27.8, 111, 768, 0, 32},
      {"RTX-A6000", 48, mib(48569), 86, 38.7, 154.8, 768, 0, 32},
      {"RTX-4000-Ada", 20, derived(20), 89, 26.7, 107, 360, 0, 32},
      {"RTX-5000-Ada", 32, derived(32), 89, 65.3, 261, 576, 0, 32},
      {"RTX-6000-Ada", 48, mib(48537), 89, 91.1, 364, 960, 0, 32},
      {"RTX-PRO-6000", 96, mib(97247), 120, 126, 504, 1792, 0, 64},

      {"RTX2060", 6, derived(6), 75, 6.5, 25.8, 336, 0, 16},
      {"RTX2060-Super", 8, derived(8), 75, 7.2, 28.7, 448, 0, 16},
      {"RTX2070", 8, derived(8), 75, 7.5, 29.9, 448, 0, 16},
      {"RTX2070-Super", 8, derived(8), 75, 9.1, 36.2, 448, 0, 16},
      {"RTX2080", 8, derived(8), 75, 10.1, 40.3, 448, 0, 16},
      {"RTX2080-Super", 8, derived(8), 75, 11.2, 44.6, 496, 0, 16},
      {"RTX2080Ti", 11, derived(11), 75, 13.4, 53.8, 616, 0, 16},
      {"RTX3050", 8, derived(8), 86, 9.1, 18.2, 224, 0, 16},
      {"RTX3060", 12, mib(11906), 86, 12.7, 25.5, 360, 0, 32},
      {"RTX3060Ti", 8, derived(8), 86, 16.2, 32.4, 448, 0, 32},
      {"RTX3070", 8, derived(8), 86, 20.3, 40.6, 448, 0, 32},
      {"RTX3070Ti", 8, derived(8), 86, 21.7, 43.5, 608, 0, 32},
      {"RTX3080-10GB", 10, derived(10), 86, 29.8, 59.5, 760, 0, 32},
      {"RTX3080-12GB", 12, derived(12), 86, 30.6, 61.3, 912, 0, 32},
      {"RTX3080Ti", 12, derived(12), 86, 34.1, 68.2, 912, 0, 32},
      {"RTX3090", 24, mib(24123), 86, 35.6, 71, 936, 0, 32},
      {"RTX3090Ti", 24, derived(24), 86, 40, 80, 1008, 0, 32},
      {"RTX4060", 8, mib(7782), 89, 15.1, 30.2, 272, 0, 16},
      {"RTX4060Ti-8GB", 8, derived(8), 89, 22.1, 44.1, 288, 0, 16},
      {"RTX4060Ti-16GB", 16, derived(16), 89, 22.1, 44.1, 288, 0, 16},
      {"RTX4070", 12, mib(11873), 89, 29.1, 58.3, 504, 0, 32},
      {"RTX4070-Super", 12, derived(12), 89, 35.5, 71, 504, 0, 32},
      {"RTX4070Ti", 12, derived(12), 89, 40.1, 80.2, 504, 0, 32},
      {"RTX4070Ti-Super", 16, derived(16), 89, 44.1, 88.2, 672, 0, 32},
      {"RTX4080", 16, mib(16049), 89, 48.7, 97.5, 717, 0, 32},
      {"RTX4080-Super", 16, derived(16), 89, 52.2, 104.4, 736, 0, 32},
      {"RTX4090", 24, mib(24091), 89, 82.6, 165, 1008, 0, 32},
      {"RTX4090D", 24, mib(24091), 89, 73.5, 147, 1008, 0, 32},
      {"RTX5050", 8, derived(8), 120, 13.2, 26.3, 320, 0, 32},
      {"RTX5060", 8, derived(8), 120, 19.2, 38.4, 448, 0, 32},
      {"RTX5060Ti-8GB", 8, derived(8), 120, 23.7, 47.4, 448, 0, 32},
      {"RTX5060Ti-16GB", 16, mib(15825), 120, 23.7, 47.4, 448, 0, 32},
      {"RTX5070", 12, derived(12), 120, 30.9, 61.7, 672, 0, 64},
      {"RTX5070Ti", 16, mib(15808), 120, 43.9, 87.9, 896, 0, 64},
      {"RTX5080", 16, derived(16), 120, 56.3, 112.6, 960, 0, 64},
      {"RTX5090", 32, mib(32119), 120, 104.8, 209.5, 1792, 0, 64},
      {"RTX5090D", 32, mib(32119), 120, 104.8, 209.5, 1792, 0, 64},  // Taken to be an RTX5090.
  };
  return cards;
}

const Card* find_card(std::string_view name) {
  const CardName wanted = read_card_name(name);
  for (const Card* card : cards_of_model(wanted.model())) {
    if (wanted.gb.value_or(card->nominal_gb) == card->nominal_gb) return card;
  }
  return nullptr;
}

std::optional<Card> find_resized_card(std::string_view name) {
  constexpr int64_t kMostGb = 1024;
  const CardName wanted = read_card_name(name);
  const std::vector<const Card*> sizes = cards_of_model(wanted.model());
  const int64_t gb = wanted.gb.value_or(0);
  if (sizes.empty() || gb < 1 || gb > kMostGb) return std::nullopt;
  Card card = *sizes.front();
  card.nominal_gb = static_cast<int>(gb);
  card.memory = derived(card.nominal_gb);
  return card;
}

const Card& nearest_card(std::string_view driver_name, Bytes memory) {
  const auto distance = [&](const Card* card) { return std::max(card->memory - memory, memory - card->memory); };
  for (CardName name = read_card_name(driver_name); !name.words.empty(); name.words.pop_back()) {
    const std::vector<const Card*> sizes = cards_of_model(name.model());
    if (!sizes.empty()) return *std::ranges::min(sizes, {}, distance);
  }
  return *find_card(memory < gib(36) ? "A10" : "A100-80GB");
}

}  // namespace shardfit
