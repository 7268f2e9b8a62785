// Decoding, JSON and redaction.
#include "base/text.h"

#include <rapidcheck.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/redaction.h"
#include "base/text_decoder.h"
#include "support/files.h"

namespace shardfit {
namespace {

using test::refusal;
using testing::HasSubstr;

template <class Unit>
std::string bytes_of(const std::basic_string<Unit>& text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (std::size_t i = 0; i < sizeof(Unit); ++i) {
      bytes += static_cast<char>(unit >> (8 * (big_endian ? sizeof(Unit) - 1 - i : i)));
    }
  }
  return bytes;
}

TEST(TextDecoder, GivesTheSameTextForEveryMarkAndEveryCut) {
  const std::u16string utf16 = u"\uFEFFa é 你 😀\uFEFF\n";
  const std::u32string utf32 = U"\uFEFFa é 你 😀\uFEFF\n";
  for (const std::string& file : {bytes_of(utf16, false), bytes_of(utf16, true), bytes_of(utf32, false),
                                  bytes_of(utf32, true), std::string("\uFEFFa é 你 😀\uFEFF\n")}) {
    for (std::size_t cut = 4; cut <= file.size(); ++cut) {
      TextDecoder decoder;
      std::string text;
      EXPECT_TRUE(decoder.append(file.substr(0, cut), false, text) && decoder.append(file.substr(cut), true, text));
      EXPECT_EQ(text, "a é 你 😀\uFEFF\n") << decoder.encoding() << " cut at " << cut;
    }
  }
}

TEST(TextDecoder, ABrokenOrUnmarkedFileIsRefusedWithItsCause) {
  const test::TempDir dir;
  const auto refused = [&](const std::string& bytes) {
    return refusal([&] { read_decoded(dir.write("a.txt", bytes), mib(1)); });
  };
  const std::string whole = bytes_of<char16_t>(u"\uFEFFa\n😀", false);
  EXPECT_EQ(refused(whole), "");
  EXPECT_EQ(refused(""), "");
  for (const std::string& broken : {whole.substr(0, 7), whole.substr(0, 8), whole.substr(0, 8) + "b" + '\0'}) {
    EXPECT_THAT(refused(broken), HasSubstr("a.txt:2: this file starts as UTF-16LE"));
  }
  EXPECT_THAT(refused(whole.substr(2)), HasSubstr("without a byte-order mark"));
}

// With few names, so that keys repeat.
std::string some_json(int depth) {
  const int kind = *rc::gen::resize(100, rc::gen::inRange(0, depth > 0 ? 3 : 1));
  if (kind == 0) return *rc::gen::element<std::string>("null", "true", "-3", "18446744073709551615", "1.50", "\"\\n\"");
  std::vector<std::string> items(*rc::gen::resize(100, rc::gen::inRange(0, 5)));
  for (std::string& item : items) {
    if (kind == 2) item = *rc::gen::element<std::string>("\"b\":", "\"a\":", "\"\":");
    item += some_json(depth - 1);
  }
  return (kind == 2 ? "{" : "[") + join(items) + (kind == 2 ? "}" : "]");
}

TEST(Json, IsReadAsTheLibraryReadsIt) {
  EXPECT_TRUE(rc::check([] {
    const std::string text = some_json(4);
    RC_ASSERT(parse_json(text, "a.json").dump() == Json::parse(text).dump());
  }));
  EXPECT_EQ(parse_json("\uFEFF[1, /* two */ 2]", "a.json").dump(), "[1,2]");
  EXPECT_THAT(refusal([] { parse_json("{\n\"a\": 1 2}", "a.json"); }), HasSubstr("a.json:2:8"));
  EXPECT_THAT(refusal([] { parse_json("1e999", "a.json"); }), HasSubstr("too large"));
  EXPECT_THAT(refusal([] { parse_json(std::string(200, '['), "a.json"); }), HasSubstr("nested more than 100"));
}

TEST(Redaction, HidesTokensAndCredentialsOnly) {
  const std::string token = "hf_" + std::string(34, 'x');
  hide_from_messages("made-up-password");
  hide_from_messages("the");
  setenv("HF_TOKEN", "made-up-variable\n", 1);
  const std::pair<std::string, std::string> cases[] = {
      {"a " + token + "/b " + token, "a ***/b ***"},
      {"ms-01234567-89ab-cdef-0123-456789abcdef.", "***."},
      {"the made-up-password, made-up-variable", "the ***, ***"},
      {"https://me:p@ss@example.org/a@b", "https://***@example.org/a@b"},
      {"\"http://example.org/a?token=abc&b=1\"", "\"http://example.org/a?token=***&b=1\""},
      {"hf_hub_token ms-swift http://example.org me@example.org",
       "hf_hub_token ms-swift http://example.org me@example.org"}};
  for (const auto& [text, shown] : cases) EXPECT_EQ(redacted(text), shown);
  EXPECT_EQ(in_quotes(token, 20), "\"***\"");
  unsetenv("HF_TOKEN");
}

}  // namespace
}  // namespace shardfit
