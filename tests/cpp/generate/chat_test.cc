#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/random.h"
#include "generate/answer_text.h"
#include "generate/sampler.h"
#include "support/files.h"

namespace shardfit {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

// How often each id is drawn from logits whose probabilities are 0.1, 0.4, 0.2 and 0.3.
std::vector<double> shares(const Sampling& sampling) {
  constexpr int kDraws = 20000;
  std::vector<double> found(4);
  for (int draw = 0; draw < kDraws; ++draw) {
    std::vector<float> logits = {std::log(1.0F), std::log(4.0F), std::log(2.0F), std::log(3.0F)};
    found.at(pick_token(logits, {}, sampling, random_bits(1, draw))) += 1.0 / kDraws;
  }
  return found;
}

auto are(const std::vector<double>& expected) { return Pointwise(DoubleNear(0.012), expected); }

TEST(Sampler, DrawsByTheProbabilitiesThatRemain) {
  EXPECT_THAT(shares({.temperature = 0}), are({0, 1, 0, 0}));
  EXPECT_THAT(shares({.temperature = 1}), are({0.1, 0.4, 0.2, 0.3}));
  EXPECT_THAT(shares({.temperature = 0.5}), are({1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0}));
  EXPECT_THAT(shares({.temperature = 1e-300}), are({0, 1, 0, 0}));
  EXPECT_THAT(shares({.temperature = 1, .top_k = 2}), are({0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_THAT(shares({.temperature = 1, .top_p = 0.75}), are({0, 4 / 9.0, 2 / 9.0, 3 / 9.0}));
  EXPECT_THAT(shares({.temperature = 1, .top_p = 0}), are({0, 1, 0, 0}));
  // top_p counts within what top_k leaves: 7/9 of that is enough, where 7/10 of all was not.
  EXPECT_THAT(shares({.temperature = 1, .top_k = 3, .top_p = 0.75}), are({0, 4 / 7.0, 0, 3 / 7.0}));
}

TEST(Sampler, PenalisesASeenTokenOnceAndTowardsLess) {
  const auto pick = [](std::vector<float> logits, const std::vector<int32_t>& seen) {
    return pick_token(logits, seen, {.repetition_penalty = 2}, 0);
  };
  EXPECT_EQ(pick({3, 2}, {0}), 1);
  EXPECT_EQ(pick({5, 2}, {0, 0, 0}), 0);
  EXPECT_EQ(pick({-2, -3}, {0}), 1);
}

TEST(Sampler, RefusesLogitsThatMeanNothing) {
  for (std::vector<float> logits : {std::vector{1.0F, NAN}, {NAN, 1.0F}, {1.0F, HUGE_VALF}, {-HUGE_VALF, -HUGE_VALF}}) {
    EXPECT_THROW(pick_token(logits, {}, {}, 0), RunError);
  }
}

// In the manner of Llama 2: a text's first space is dropped, and bytes stand in for missing characters.
constexpr const char* kTokenizer = R"({
  "added_tokens": [{"id": 0, "content": "<s>", "special": true}],
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "merges": [], "vocab": {"<s>": 0, "▁a": 1, "<0xE6>": 2, "<0xB0>": 3, "<0xB4>": 4}}})";

std::vector<std::string> streamed(const std::vector<int32_t>& ids, bool skip_special_tokens = true) {
  const test::TempDir folder;
  folder.write("tokenizer.json", kTokenizer);
  const Tokenizer tokenizer(folder.path());
  AnswerStream stream(tokenizer, skip_special_tokens);
  std::vector<std::string> pieces;
  pieces.reserve(ids.size() + 1);
  for (const int32_t id : ids) pieces.push_back(stream.add(id));
  pieces.push_back(stream.finish());
  return pieces;
}

TEST(AnswerStream, GivesWholeCharactersAndKeepsSpaces) {
  using testing::ElementsAre;
  EXPECT_THAT(streamed({1, 2, 3, 4, 2, 3, 4, 1}), ElementsAre("a", "", "", "水", "", "", "水", " a", ""));
  EXPECT_THAT(streamed({1, 0, 99, 1}), ElementsAre("a", "", "", " a", ""));
  EXPECT_THAT(streamed({1, 0}, /*skip_special_tokens=*/false), ElementsAre("a", "<s>", ""));
  EXPECT_THAT(streamed({2, 3, 4, 2}), ElementsAre("", "", "水", "", "\uFFFD"));
}

TEST(AnswerText, SpellsOutWhatATerminalWouldObey) {
  EXPECT_EQ(without_controls("a\x1b]0;x\a\r\u009b2J\x7f\té\n"), "a\\x1b]0;x\\x07\\x0d\\x9b2J\\x7f\té\n");
}

}  // namespace
}  // namespace shardfit
