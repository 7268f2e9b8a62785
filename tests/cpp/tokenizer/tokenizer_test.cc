// Files, refusals and extremes. tests/python/test_tokenizer.py compares ids with the tokenizers library.
#include "tokenizer/tokenizer.h"

#include <rapidcheck.h>

#include <array>
#include <set>
#include <thread>

#include "support/files.h"
#include "tokenizer/unicode.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {
namespace {

using test::refusal;
using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

constexpr std::string_view kFile = R"({
  "added_tokens": [{"id": 9, "content": "<é>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+|\\p{L}+"}, "behavior": "Isolated"},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null, "merges": ["a a", ["aa", "aa"], "Ġ Ġ"],
            "vocab": {"a": 0, "b": 1, "Ġ": 2, "aa": 3, "aaaa": 4, "ĠĠ": 5, "Ì": 6, "ģ": 7, "£": 8}}})";

class TokenizerTest : public testing::Test {
 protected:
  // Reads kFile, with `from` replaced by `to`.
  Tokenizer load(std::string_view from = "", std::string_view to = "") const {
    dir_.write("tokenizer.json", std::string(kFile).replace(kFile.find(from), from.size(), to));
    return Tokenizer(dir_.path());
  }

  static std::vector<int32_t> encode(const Tokenizer& tokenizer, std::string_view text) {
    std::vector<int32_t> ids;
    tokenizer.encode(text, ids);
    return ids;
  }

  test::TempDir dir_;
};

TEST_F(TokenizerTest, AppendsIdsAndKnowsItsTokens) {
  const Tokenizer tokenizer = load();
  std::vector<int32_t> ids{1};
  tokenizer.encode("aaaaaaa<é> b", ids);
  EXPECT_THAT(ids, ElementsAre(1, 4, 3, 0, 9, 2, 1));
  EXPECT_EQ(tokenizer.decode(ids), "baaaaaaa<é> b");
  EXPECT_EQ(tokenizer.decode(std::array{-1, 6, 10}), "\uFFFD");
  EXPECT_EQ(tokenizer.size(), 10);
  EXPECT_EQ(tokenizer.id_of("<é>"), 9);
  EXPECT_EQ(tokenizer.id_of("ĠĠ"), 5);
  EXPECT_EQ(tokenizer.id_of("c"), std::nullopt);
}

// Each step is within its own limit, but a few dozen would turn one letter into gigabytes.
TEST_F(TokenizerTest, RefusesStepsThatMultiplyTheText) {
  const std::string step = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aaaaaaaa"})";
  const auto sequence = [](const std::string& list, const std::string& steps) {
    return R"({"type": "Sequence", ")" + list + R"(": [)" + steps + "]}";
  };
  const std::string twice = step + "," + step;
  EXPECT_EQ(encode(load(R"({"type": "NFC"})", sequence("normalizers", twice)), "a"), std::vector(16, 4));
  EXPECT_THAT(refusal([&] { load(R"({"type": "NFC"})", sequence("normalizers", twice + "," + step)); }),
              AllOf(HasSubstr("normalizers[2]"), HasSubstr("over 64 times as long")));
  EXPECT_THAT(refusal([&] { load(R"({"type": "ByteLevel"})", sequence("decoders", twice + "," + step)); }),
              HasSubstr("decoders[2]"));
  const std::string metaspace = R"({"type": "Metaspace", "replacement": "_"},)";
  EXPECT_THAT(refusal([&] { load(R"({"type": "Split")", metaspace + metaspace + R"({"type": "Split")"); }),
              HasSubstr("a second Metaspace"));
}

TEST_F(TokenizerTest, RefusesSettingsWithTooManyKeysInOneObject) {
  std::string keys = R"("k": 0)";
  for (int i = 1; i < 100'000; ++i) keys += R"(,"k": 0)";
  dir_.write("tokenizer_config.json", R"({"a": {)" + keys + R"(}, "b": {)" + keys + "}}");
  EXPECT_EQ(refusal([&] { load(); }), "");
  dir_.write("tokenizer_config.json", R"({"a": {"one more": {},)" + keys + "}}");
  EXPECT_THAT(refusal([&] { load(); }), HasSubstr("tokenizer_config.json: an object has more than 100,000 keys"));
}

// Any quadratic step would take hours here.
TEST_F(TokenizerTest, EncodesMegabyteRuns) {
  const Tokenizer tokenizer = load();
  EXPECT_TRUE(encode(tokenizer, std::string(1 << 20, 'a')) == std::vector(1 << 18, 4));
  EXPECT_TRUE(encode(tokenizer, std::string(1 << 20, ' ')) == std::vector(1 << 19, 5));

  std::string marks, below, above;
  for (int i = 0; i < 1 << 18; ++i) marks += "\u0301\u0323", below += "\u0323", above += "\u0301";
  EXPECT_TRUE(tokenizer.decode(encode(tokenizer, marks)) == below + above);

  EXPECT_THAT(encode(load(R"("<é>")", R"(" ", "lstrip": true, "rstrip": true)"), std::string(1 << 20, ' ')),
              ElementsAre(9));
}

TEST_F(TokenizerTest, RefusesTextThatItCannotEncode) {
  const Tokenizer tokenizer = load();
  for (const char* text : {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\x80"}) {
    EXPECT_THAT(refusal([&] { encode(tokenizer, text); }), HasSubstr("not valid UTF-8 at byte 3"));
  }
  EXPECT_THAT(refusal([&] { encode(tokenizer, std::string(5 << 20, ' ')); }), HasSubstr("four million"));
}

TEST_F(TokenizerTest, ThreadsShareOne) {
  const Tokenizer tokenizer = load();
  std::string text;
  for (int i = 0; i < 5000; ++i) text += "aaab  ba<é>";
  std::array<std::vector<int32_t>, 4> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (auto& ids : results) threads.emplace_back([&] { tokenizer.encode(text, ids); });
  }
  for (const auto& ids : results) EXPECT_TRUE(ids == encode(tokenizer, text));
}

TEST_F(TokenizerTest, NamesWhatIsUnsupportedOrBroken) {
  const std::string deep(100'000, '[');
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"BPE", "Unigram", R"(model asks for "Unigram")"},
      {"null", "0.1", "asks for dropout"},
      {"null", R"(null, "byte_fallback": true)", "asks for byte_fallback after ByteLevel"},
      {"null", R"(null, "end_of_word_suffix": "</w>")", "asks for end_of_word_suffix"},
      {"null", R"(null, "unk_token": "?")", R"(model.unk_token needs the token "?")"},
      {"NFC", "NFKC", R"(normalizer asks for "NFKC")"},
      {"Split", "Whitespace", R"(pre_tokenizer.pretokenizers[0] asks for "Whitespace")"},
      {R"("Split")", R"("Metaspace", "replacement": "ab")", "replacement must be one character"},
      {R"("NFC")", R"("Replace", "content": "a", "pattern": {"String": ""})", "must be at least one character"},
      {R"("decoder")", R"("post_processor": {"type": "BertProcessing"}, "decoder")", R"(asks for "BertProcessing")"},
      {"Split", "ByteLevel", "after ByteLevel"},
      {R"("ByteLevel"})", R"("WordPiece"})", R"(decoder asks for "WordPiece")"},
      {"(?!", "((?!", "not a valid regular expression"},
      {"true", "1", "added_tokens[0].special must be true or false"},
      {R"("b": 1)", R"("b": -1)", R"(the id of "b")"},
      {R"("b": 1)", R"("b": 4000000000)", R"(the id of "b")"},
      {"a a", "a a a", "model.merges[0] must be two tokens"},
      {R"(["aa", "aa"])", R"(["aa"])", "model.merges[1] must be two tokens"},
      {"a a", "a b", R"(model.merges[0] needs the token "ab")"},
      {"8}}}", "8", "tokenizer.json:9:"},
      {"null", deep, "more than 100 levels"},
      {kFile, "[]", "must be an object"},
      {kFile, "version https://git-lfs.github.com/spec/v1", "git lfs pull"}};
  for (const auto& edit : cases) {
    EXPECT_THAT(refusal([&] { load(edit[0], edit[1]); }), AllOf(HasSubstr("tokenizer.json"), HasSubstr(edit[2])));
  }
}

TEST_F(TokenizerTest, ADamagedFileLoadsOrIsRefused) {
  EXPECT_TRUE(rc::check([this] {
    std::string text(kFile);
    const std::size_t at = *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, text.size()));
    text.replace(at, *rc::gen::inRange(0, 12), *rc::gen::element<std::string>("", "[", "{}", "7", "\"", ",", "\xFF"));
    refusal([&] {  // Any other exception fails the property.
      const Tokenizer tokenizer = load(kFile, text);
      for (const int32_t id : encode(tokenizer, "aaab  <é>")) RC_ASSERT(id < tokenizer.size());
    });
  }));
}

TEST_F(TokenizerTest, NamesWhatIsWrongWithTheOtherForms) {
  EXPECT_FALSE(Tokenizer::exists_in(dir_.path()));
  EXPECT_THAT(refusal([this] { Tokenizer{dir_.path()}; }), HasSubstr("there is no tokenizer.json,"));

  // A file, its content, tokenizer_config.json, and the message.
  constexpr const char* kGpt2 = R"({"tokenizer_class": "GPT2Tokenizer"})";
  const std::vector<std::array<std::string, 4>> cases = {
      {"tokenizer.model", "", "{}", "tokenizer.model: this is not a SentencePiece model"},
      {"tokenizer.model", "\x0A\xFF\xFF", R"({"tokenizer_class": "LlamaTokenizer"})", "not a SentencePiece model"},
      {"tokenizer.model", "version https://git-lfs.github.com/spec/v1", "{}", "git lfs pull"},
      {"tokenizer.model", "IQ== 0\n", "{}", "ChatGLM4Tokenizer"},
      {"ice_text.model", "", R"({"remove_space": true})", "remove_space is not supported"},
      {"ice_text.model", "", R"({"num_image_tokens": -1})", "num_image_tokens must be a whole number"},
      {"qwen.tiktoken", "IQ== 0\r\n\r\nIg=\r\n", "{}", R"(qwen.tiktoken:3: "Ig=" is not a token in base64)"},
      {"qwen.tiktoken", "I?== 0\n", "{}", "qwen.tiktoken:1:"},
      {"qwen.tiktoken", "IQ== 0\n", "{}", "each single byte"},
      {"qwen.tiktoken", "", R"({"added_tokens_decoder": {"x": "y"}})", "must be a whole number"},
      {"merges.txt", "a b", "{}", "GPT2Tokenizer or Qwen2Tokenizer"},
      {"merges.txt", "#version: 0.2\na", kGpt2, R"(merges.txt:2: "a" is not two tokens)"},
      {"merges.txt", "a b", kGpt2, R"(merges.txt: merges[0] needs the token "ab")"}};
  for (const auto& [name, content, config, message] : cases) {
    const test::TempDir dir;
    dir.write("vocab.json", R"({"a": 0, "b": 1})");
    dir.write(name, content);
    dir.write("tokenizer_config.json", config);
    EXPECT_TRUE(Tokenizer::exists_in(dir.path()));
    EXPECT_THAT(refusal([&dir] { Tokenizer{dir.path()}; }), HasSubstr(message));
  }
}

TEST_F(TokenizerTest, NewTokensTakeTheNextIdsAndSurviveSaving) {
  for (const char* key : {"added_tokens", "unused"}) {  // With and without a list to replace.
    const int32_t next = load("added_tokens", key).size();
    const Tokenizer tokenizer(dir_.path(), {"aa", "x\"}", "", "x\"}"}, {"<y>"});
    EXPECT_THAT(tokenizer.new_tokens(), ElementsAre(FieldsAre(3, "aa", false), FieldsAre(next, "x\"}", false),
                                                    FieldsAre(next + 1, "<y>", true)));
    EXPECT_EQ(tokenizer.token_of(next + 1), "<y>");

    const test::TempDir saved;
    tokenizer.save(saved.path());
    std::filesystem::remove(saved.path() / "added_tokens.json");
    EXPECT_THAT(encode(Tokenizer(saved.path()), "aaaa<y>x\"}"), ElementsAre(3, 3, next + 1, next));
  }
  EXPECT_THAT(refusal([this] { Tokenizer(dir_.path(), {"\xFF"}); }), HasSubstr("cannot be added"));
}

TEST_F(TokenizerTest, TheFingerprintFollowsContentAndNotPlace) {
  const test::TempDir copy;
  load().save(copy.path());
  EXPECT_EQ(Tokenizer(copy.path()).fingerprint(), load().fingerprint());

  std::set<std::string> prints;
  prints.insert(load("NFC\"", "NFC\" ").fingerprint());
  prints.insert(load().fingerprint());
  prints.insert(Tokenizer(dir_.path(), {"x"}).fingerprint());
  prints.insert(Tokenizer(dir_.path(), {"y"}).fingerprint());
  prints.insert(Tokenizer(dir_.path(), {}, {"x"}).fingerprint());
  dir_.write("tokenizer_config.json", R"({"eos_token": "a"})");
  prints.insert(load().fingerprint());
  EXPECT_EQ(prints.size(), 6);
}

TEST_F(TokenizerTest, OneThreadNeverMixesTheWordsOfTwo) {
  const Tokenizer first = load();
  const Tokenizer second = load(R"("a": 0, "b": 1)", R"("a": 1, "b": 0)");
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(encode(first, "ab"), ElementsAre(0, 1));
    EXPECT_THAT(encode(second, "ab"), ElementsAre(1, 0));
  }
}

TEST_F(TokenizerTest, ReadsRolesAndTheTemplateFromEveryPlace) {
  const auto settings = [this] {
    const Tokenizer tokenizer = load();
    const auto& [bos, eos, pad] = tokenizer.special_tokens();
    return std::vector{bos, eos, pad, tokenizer.chat_template()};
  };
  EXPECT_THAT(settings(), ElementsAre("", "", "", ""));
  dir_.write("tokenizer_config.json", R"({"bos_token": {"content": "B"}, "eos_token": "E", "chat_template": "T"})");
  EXPECT_THAT(settings(), ElementsAre("B", "E", "", "T"));
  dir_.write("special_tokens_map.json", R"({"eos_token": {"content": "e"}, "pad_token": "p"})");
  EXPECT_THAT(settings(), ElementsAre("B", "e", "p", "T"));
  dir_.write("special_tokens_map.json", R"({"pad_token": 0})");
  EXPECT_THAT(refusal(settings), HasSubstr("special_tokens_map.json: pad_token must be a string"));
  dir_.write("tokenizer_config.json", R"({"added_tokens_decoder": {}, "bos_token": null, "eos_token": "E",
      "chat_template": [{"name": "tool_use", "template": "U"}, {"name": "default", "template": "D"}]})");
  EXPECT_THAT(settings(), ElementsAre("", "E", "", "D"));
  dir_.write("chat_template.jinja", "J");
  EXPECT_THAT(settings(), ElementsAre("", "E", "", "J"));
}

TEST(Spelling, AnyBytesSurviveIt) {
  EXPECT_TRUE(rc::check([](const std::string& bytes) {
    std::string spelling, back;
    append_spelling(bytes, spelling);
    RC_ASSERT(unicode::find_invalid(spelling) == std::string::npos);
    append_bytes(spelling, back);
    RC_ASSERT(back == bytes);
  }));
}

}  // namespace
}  // namespace shardfit
