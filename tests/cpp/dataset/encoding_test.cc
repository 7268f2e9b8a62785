#include "templates/encoding.h"

#include <rapidcheck.h>

#include <nlohmann/json.hpp>
#include <set>

#include "support/files.h"
#include "templates/chat_template.h"
#include "templates/jinja.h"

namespace shardfit {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

// One token for each byte, and the special ones that the tests use.
Tokenizer make_tokenizer(const test::TempDir& dir, const Json& settings) {
  Json file = Json::parse(R"({"model": {"type": "BPE", "merges": []}, "decoder": {"type": "ByteLevel"},
                              "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}})");
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
    const std::string letter =
        code < 128 ? std::string(1, code) : std::string{char(0xC0 | code >> 6), char(0x80 | (code & 63))};
    file["model"]["vocab"][letter] = byte;
  }
  int32_t id = 256;
  for (const char* token : {"<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "[gMASK]", "<sop>",
                            "<|user|>", "<|assistant|>", "<｜User｜>", "<｜Assistant｜>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", token}, {"special", true}, {"normalized", false}});
  }
  dir.write("tokenizer.json", file.dump());
  dir.write("tokenizer_config.json", settings.dump());
  return Tokenizer(dir.path());
}

// The user and the assistant in turn.
Conversation chat_of(const std::vector<std::string>& texts, const char* system = nullptr) {
  Conversation conversation;
  if (system != nullptr) conversation.messages.push_back(system_message(system));
  for (std::size_t at = 0; at < texts.size(); ++at) {
    conversation.messages.push_back(at % 2 == 0 ? user_message(texts[at]) : assistant_message(texts[at]));
  }
  return conversation;
}

class Encoding : public testing::Test {
 protected:
  RowEncoder encoder() const { return {settings, tokenizer, model, cutoff}; }
  void use_swift(const char* name) {
    settings = {.rules = DataRules::kSwift, .template_name = name, .overlong = Overlong::kDrop};
  }

  // The labels between « and », and the ids elsewhere.
  std::string marked(const EncodedRow& row) const {
    std::string text;
    for (std::size_t begin = 0, end = 0; begin < row.ids.size(); begin = end) {
      const bool learned = row.labels[begin] != kNoLabel;
      while (end < row.ids.size() && (row.labels[end] != kNoLabel) == learned) ++end;
      const std::string piece = tokenizer.decode(std::span(learned ? row.labels : row.ids).subspan(begin, end - begin));
      text += learned ? "«" + piece + "»" : piece;
    }
    return text;
  }
  std::string marked(const Conversation& conversation) const { return marked(encoder().encode(conversation).at(0)); }

  std::string fault(const Conversation& conversation) const {
    try {
      encoder().encode(conversation);
    } catch (const BadRow& bad) {
      return bad.what();
    }
    return "";
  }

  test::TempDir dir;
  Tokenizer tokenizer = make_tokenizer(dir, {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"pad_token", "<pad>"}});
  ModelFacts model{.vocabulary = 300, .model_type = "llama"};
  DataSettings settings;
  int64_t cutoff = 1000;
  Conversation two_turns = chat_of({"q", "a", "r", "b"});
};

TEST_F(Encoding, AnEfficientEosIsTheLabelOfTheNextPrompt) {
  settings.template_name = "glm4";
  EXPECT_EQ(marked(two_turns), "[gMASK]<sop><|user|>\nq<|assistant|>«\na</s>»\nr<|assistant|>«\nb</s>»");
  settings.train_on_prompt = true;
  EXPECT_THAT(test::refusal([&] { encoder(); }), HasSubstr("`train_on_prompt` cannot be used"));
}

TEST_F(Encoding, ThoughtsFollowTheJobsSwitches) {
  settings.template_name = "deepseekr1";
  const Conversation thinking = chat_of({"q", "<think>\nHm\n</think>\n\na", "r", "b"});
  EXPECT_THAT(marked(thinking), AllOf(HasSubstr("«<think>\nHm\n"), EndsWith("«<think>\n\n</think>\n\nb</s>»")));
  settings.mask_history = true;
  EXPECT_EQ(marked(thinking),
            "<s><｜User｜>q<｜Assistant｜>a</s><｜User｜>r<｜Assistant｜>«<think>\n\n</think>\n\nb</s>»");
  settings.enable_thinking = false;
  EXPECT_THAT(marked(thinking), EndsWith("<think>\n\n</think>\n\n«b</s>»"));
}

TEST_F(Encoding, MaskedHistoryIsCutFromTheFront) {
  settings = {.template_name = "empty", .mask_history = true};
  cutoff = 4;
  EXPECT_EQ(marked(chat_of({"q", "a", "rr", "bb"}, "S")), "rr«bb»");
}

TEST_F(Encoding, SwiftLearnsASeparatorOnlyIfItBeginsWithTheSuffix) {
  use_swift("default");
  settings.default_system = "";
  EXPECT_EQ(marked(two_turns), "### Human:\nq\n\n### Assistant:\n«a»\n\n### Human:\nr\n\n### Assistant:\n«b</s>»");
  use_swift("qwen3");
  EXPECT_THAT(marked(two_turns), HasSubstr("assistant\n<think>\n\n</think>\n\n«a<|im_end|>\n»<|im_start|>user"));
  two_turns.messages[1].loss = false;
  EXPECT_THAT(marked(two_turns), HasSubstr("</think>\n\na<|im_end|>\n<|im_start|>user"));
}

TEST_F(Encoding, LongRowsFollowTheJobsRule) {
  use_swift("dummy");
  cutoff = 4;
  const Conversation text = chat_of({"", "abcdef"});
  EXPECT_EQ(fault(text), "it is longer than `max_length` 4");
  settings.overlong = Overlong::kKeepStart;
  EXPECT_EQ(marked(text), "a«bcd»");
  EXPECT_THAT(fault(chat_of({"qqqq", "a"})), HasSubstr("leaves no token of an answer"));
  settings.overlong = Overlong::kKeepEnd;
  EXPECT_EQ(marked(text), "d«ef</s>»");
  settings.overlong = Overlong::kSplit;
  const std::vector<EncodedRow> rows = encoder().encode_text("abcdefgh");  // The lone eos that is left has no target.
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(marked(rows[1]), "e«fgh»");
}

TEST_F(Encoding, PretrainingLearnsAnEosThatAlsoPads) {
  tokenizer = make_tokenizer(dir, {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"add_bos_token", true}});
  settings.task = Task::kPretrain;
  const RowEncoder pretraining = encoder();
  EXPECT_EQ(marked(pretraining.encode_text("ab").at(0)), "«<s>ab</s>»");
  std::vector<int32_t> ids;
  pretraining.append_text("ab", ids);
  pretraining.append_text("c", ids);
  EXPECT_EQ(marked(pretraining.label_block(ids)), "«<s>b</s>c</s>»");
  EXPECT_THAT(pretraining.format().jinja, IsEmpty());
}

TEST_F(Encoding, AnEmbeddingTextEndsWhereItsTemplateSays) {
  const auto text = [&](const char* name) {
    use_swift(name);
    const Conversation one = chat_of({"t"}, "S");
    return tokenizer.decode(encoder().encode_for_embedding(one).ids);
  };
  EXPECT_EQ(text("qwen3_emb"), "S t<|endoftext|>");
  EXPECT_THAT(text("qwen"), EndsWith("user\nt<|im_end|>\n<|im_start|>assistant\n"));
  settings.use_chat_template = false;
  EXPECT_THAT(encoder().encode_for_embedding(chat_of({"t"})).ids, ElementsAre('t'));
}

TEST_F(Encoding, ADescribedTemplateAlwaysEndsItsAnswers) {
  settings.custom_template = {.system = "({x})", .user = "Q{round1} {x} A", .assistant = "{x}.", .prefix = "<s>"};
  EXPECT_EQ(marked(chat_of({"q", "a"}, "{x}")), "<s>({x})Q1 q A«a.</s>»");
  settings.custom_template->assistant = "{x}<|im_end|>\n";
  EXPECT_THAT(marked(two_turns), EndsWith("Q2 r A«b<|im_end|>\n»"));
  EXPECT_EQ(encoder().format().stop_ids.back(), tokenizer.id_of("<|im_end|>"));
}

TEST_F(Encoding, AnUnsuitedTemplateIsAWarning) {
  tokenizer = make_tokenizer(dir, {{"eos_token", "</s>"}, {"chat_template", "{{'<｜Assistant｜>'}} </think>"}});
  settings.template_name = "llama3";
  EXPECT_THAT(encoder().warnings(),
              ElementsAre(AllOf(HasSubstr("\"llama3\" is not this model's own"), HasSubstr("no token for <|eot_id|>"),
                                HasSubstr("Leave `template` out"))));
  EXPECT_EQ(encoder().format().special_tokens.eos, "</s>");
  settings.template_name = "qwen25";
  EXPECT_THAT(test::refusal([&] { encoder(); }), AllOf(HasSubstr("\"qwen25\" is not known"), HasSubstr("smollm2")));
}

TEST_F(Encoding, AnEmptyThoughtForAModelThatNeverThinksIsAWarning) {
  settings.template_name = "qwen3";
  tokenizer = make_tokenizer(dir, {{"eos_token", "</s>"}, {"chat_template", "<|im_start|>"}});
  EXPECT_THAT(encoder().warnings(), ElementsAre(HasSubstr("empty thought")));
  tokenizer = make_tokenizer(dir, {{"eos_token", "</s>"}, {"chat_template", "<|im_start|>{{ enable_thinking }}"}});
  EXPECT_THAT(encoder().warnings(), IsEmpty());
}

TEST_F(Encoding, WithoutATemplateAnInstructionGoesBeforeTheTextToEmbed) {
  use_swift("");
  settings.task = Task::kEmbedding;
  settings.use_chat_template = false;
  settings.text_prompt = "query: ";
  EXPECT_EQ(tokenizer.decode(encoder().encode_for_embedding(chat_of({"t"}, "S")).ids), "S query: t");
}

TEST_F(Encoding, TheFingerprintChangesWithWhatChangesRows) {
  std::set<std::string> seen;
  const auto is_new = [&] { return seen.insert(encoder().fingerprint()).second; };
  for (const DataRules& rules : {DataRules::kSwift, DataRules::kLlamaFactory}) {
    for (const ChatTemplate& chat : known_templates(rules)) {
      settings = {.rules = rules, .template_name = chat.name};
      EXPECT_TRUE(is_new()) << chat.name;
    }
  }
  settings.template_name = "qwen3";
  EXPECT_FALSE(is_new());
  for (bool* flag : {&settings.enable_thinking, &settings.mask_history, &settings.train_on_prompt}) {
    *flag = !*flag;
    EXPECT_TRUE(is_new());
  }
  settings.default_system = "Other";
  EXPECT_TRUE(is_new());
  --cutoff;
  EXPECT_TRUE(is_new());
}

TEST_F(Encoding, EveryRowFitsAndHasATarget) {
  EXPECT_TRUE(rc::check([&] {
    const DataRules rules = *rc::gen::element(DataRules::kLlamaFactory, DataRules::kSwift);
    const std::vector<ChatTemplate>& table = known_templates(rules);
    settings = {.rules = rules, .template_name = table[*rc::gen::inRange(0, 1000) % table.size()].name};
    settings.mask_history = *rc::gen::arbitrary<bool>();
    settings.overlong = *rc::gen::element(Overlong::kCutEachTurn, Overlong::kKeepEnd, Overlong::kSplit);
    cutoff = *rc::gen::inRange(1, 200);
    const auto text = rc::gen::element<std::string>("", "\n", "a b", "<think>\n", "</think>", "{x}", "</s>");
    const auto role = rc::gen::element<std::string>(kSystemRole, kUserRole, kAssistantRole, kAssistantRole, kToolRole);
    Conversation conversation;
    for (int left = *rc::gen::inRange(1, 8); left > 0; --left) {
      Message& message = conversation.messages.emplace_back(Message{.role = *role, .text = *text + *text});
      if (!message.is_answer()) continue;
      message.reasoning = *text;
      message.calls.resize(*rc::gen::element(0, 0, 1, 2), {.name = "f"});
      message.loss = *rc::gen::element<std::optional<bool>>(std::nullopt, std::nullopt, false, true);
    }
    if (!fault(conversation).empty()) return;
    for (const EncodedRow& row : encoder().encode(conversation)) {
      RC_ASSERT(std::ssize(row.ids) <= cutoff);
      RC_ASSERT(row.labels.size() == row.ids.size());
      RC_ASSERT(count_targets(row.labels) > 0);
    }
  }));
}

TEST(Jinja, ALiteralKeepsAnyText) {
  EXPECT_TRUE(rc::check([](const std::string& text) {
    const std::string literal = jinja_literal(text);
    RC_ASSERT(jinja_unescape(literal.substr(1, literal.size() - 2)) == text);
  }));
}

// The ids are those of the model's own SentencePiece file for "你好".
TEST_F(Encoding, ChatGlm6BLearnsOnlyTheLastAnswerAndKeepsItsMarkersWhenCut) {
  SKIP_WITHOUT_SHARED();
  tokenizer = Tokenizer(test::shared_dir() / "corpus/tokenizers/chatglm-6b");
  model = {.vocabulary = 130528, .model_type = "chatglm"};
  const EncodedRow row = encoder().encode(chat_of({"你好", "你好"})).at(0);
  EXPECT_THAT(row.ids, ElementsAre(5, 74874, 130001, 130004, 5, 74874, 130005));
  EXPECT_THAT(row.labels, ElementsAre(kNoLabel, kNoLabel, kNoLabel, 130004, 5, 74874, 130005));

  std::vector<int32_t> history;
  tokenizer.encode("[Round 0]\n问：q\n答：a\n[Round 1]\n问：r\n答：", history);
  history.push_back(130001);
  const EncodedRow longer = encoder().encode(two_turns).at(0);
  EXPECT_EQ(std::vector(longer.ids.begin(), std::ranges::find(longer.ids, 130004)), history);
  EXPECT_EQ(std::ranges::count(longer.labels, kNoLabel), std::ssize(history));

  cutoff = 5;
  EXPECT_THAT(encoder().encode(chat_of({"你好", "你好"})).at(0).ids, ElementsAre(5, 130001, 130004, 5, 130005));
  settings.train_on_prompt = true;
  EXPECT_THAT(test::refusal([&] { encoder(); }), HasSubstr("cannot be trained on its prompts"));
}

// With the name, the newline stays as it does in LLaMA-Factory.
TEST_F(Encoding, PhisEndTokenKeepsItsNewlineOnlyIfTheTemplateIsNamed) {
  SKIP_WITHOUT_SHARED();
  tokenizer = Tokenizer(test::shared_dir() / "corpus/tokenizers/phi-3-mini");
  model = {.vocabulary = 32064, .model_type = "phi3"};
  const Conversation hello = chat_of({"Hello", "Hi"});
  EXPECT_THAT(encoder().encode(hello).at(0).ids, ElementsAre(32010, 15043, 32007, 32001, 6324, 32007, 32000));
  settings.template_name = "phi";
  EXPECT_THAT(encoder().encode(hello).at(0).ids,
              ElementsAre(32010, 15043, 32007, 29871, 13, 32001, 6324, 32007, 29871, 13));
}

TEST_F(Encoding, TheFirstQwenGetsTheEndTokenThatItsTokenizerLacks) {
  SKIP_WITHOUT_SHARED();
  const test::TempDir folder;
  std::filesystem::copy(test::shared_dir() / "corpus/tokenizers/qwen/qwen.tiktoken", folder.path());
  tokenizer = Tokenizer(folder.path());
  model = {.vocabulary = 151936, .model_type = "qwen"};
  EXPECT_THAT(marked(two_turns),
              AllOf(HasSubstr("system\nYou are a helpful assistant.<"), EndsWith("«b<|im_end|>\n»")));
  EXPECT_THAT(encoder().format().stop_ids, ElementsAre(151645));
  use_swift("");
  EXPECT_THAT(encoder().format().stop_ids, ElementsAre(151643, 151645));
  EXPECT_EQ(encoder().format().pad_id, 151643);
}

}  // namespace
}  // namespace shardfit
