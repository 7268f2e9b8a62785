// All that a row holds reaches the tokens, or the model's own template.
#include <rapidcheck.h>

#include "data_fixture.h"
#include "rows/json_value.h"
#include "templates/agent_template.h"
#include "templates/transcript.h"

namespace shardfit::data_test {
namespace {

using testing::Not;

constexpr const char* kAsk = R"({"role": "user", "content": "Go"})";
constexpr const char* kClose = R"({"role": "tool", "content": "7"}, {"role": "assistant", "content": "Done"})";

std::string row_of(const std::string& messages, const std::string& more = "") {
  return R"({"messages": [)" + messages + "]" + more + "}";
}
std::string with_call(const std::string& answer, const std::string& more = "") {
  return row_of(std::string(kAsk) + ", " + answer + ", " + kClose, more);
}
Transcript transcribe(const std::string& row, const TranscriptStyle& style = {}) {
  return transcript_of(read_conversation(parse_data_json(row), {.formatting = Formatting::kDetected}), style);
}

class Messages : public Data {
 protected:
  // The same row by path and through dataset_info.json, which must agree.
  std::string trained(const std::string& row) {
    std::string text = marked(load_path(row).train);
    if (settings.rules == DataRules::kSwift) return text;
    settings.datasets = {"set"};
    const Dataset listed = load(row, R"("formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": {
        "role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant",
        "system_tag": "system", "observation_tag": "tool", "function_tag": "function_call"})");
    EXPECT_EQ(marked(listed.train), text);
    return text;
  }
  std::string cause(const std::string& row) {
    return test::refusal([&] { load_path(row); });
  }
};

TEST_F(Messages, EverySpellingOfACallGivesTheSameRow) {
  settings.template_name = "qwen";
  const std::vector<std::string> spellings = {
      R"({"role": "assistant", "content": "Wait.", "tool_calls": [{"function": {"name": "f", "arguments": {"n":1.50}}}]})",
      R"({"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "f", "arguments": "{\"n\":1.50}"}]})",
      R"({"role": "assistant", "content": "Wait.", "tool_calls": "[{'name': 'f', 'parameters': {'n': 1.50}}]"})",
      R"({"role": "assistant", "content": "Wait.", "function_call": {"name": "f", "arguments": "{\"n\":1.50}"}})",
      R"({"role": "assistant", "content": [{"type": "text", "text": "Wait."},
                                           {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1.50}}]})",
      R"({"role": "assistant", "content": "Wait."}, {"role": "function_call", "content": {"name": "f", "arguments": {"n": 1.50}}})",
      R"({"role": "function_call",
          "content": "Wait.\n<tool_call>{\"name\": \"f\", \"arguments\": \"{\\\"n\\\": 1.50}\"}</tool_call>"})"};
  for (const std::string& answer : spellings) {
    EXPECT_THAT(
        trained(with_call(answer)),
        HasSubstr("«Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1.50}}\n</tool_call><|im_end|>\n»"))
        << answer;
  }
  EXPECT_THAT(cause(with_call(R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{\"n\": "}]})")),
              HasSubstr("arguments are not valid JSON"));
}

TEST_F(Messages, TextStaysOutsideTheMarkersOfACall) {
  const std::string row = with_call(R"({"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "f"}]})");
  settings.template_name = "mistral";
  EXPECT_THAT(trained(row), HasSubstr(R"(« Wait.[TOOL_CALLS] [{"name": "f", "arguments": {}}]<)"));
  settings.template_name = "glm4";
  EXPECT_THAT(trained(row), HasSubstr("«\nWait.<|assistant|>f\n{}"));
}

TEST_F(Messages, TagsInsideArgumentsAreText) {
  settings.template_name = "qwen";
  const std::string call = R"({"name": "f", "arguments": {"s": "<tool_call>1</tool_call><think>\nx\n</think>\n\n"}})";
  EXPECT_THAT(trained(with_call(Json{{"role", "function_call"}, {"content", call}}.dump())), HasSubstr(call));
}

TEST_F(Messages, ResultsFollowTheOrderOfTheirCalls) {
  settings.template_name = "qwen";
  EXPECT_THAT(
      trained(row_of(std::string(kAsk) + R"(,
      {"role": "assistant", "tool_calls": [{"id": "a", "name": "f"}, {"id": "b", "name": "g"}]},
      {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "second"}]},
      {"role": "tool", "tool_call_id": "a", "content": {"price": 2.50}},
      {"role": "user", "content": "Hurry"}, {"role": "assistant", "content": "Done"})")),
      EndsWith("»<|im_start|>user\n<tool_response>\n{\"price\": 2.50}\n</tool_response>\n<tool_response>\nsecond\n"
               "</tool_response><|im_end|>\n<|im_start|>user\nHurry<|im_end|>\n<|im_start|>assistant\n"
               "«Done<|im_end|>\n»"));
}

TEST_F(Messages, ReasoningIsLearnedBeforeTheAnswer) {
  const std::vector<std::string> spellings = {
      R"("content": "No.", "reasoning_content": "Hm")",
      R"("content": "No.", "thinking": "\nHm\n", "reasoning": null)",
      R"("content": "No.", "reasoning": "Hm", "reasoning_content": "Hm")",
      R"("content": "<think>\nHm\n</think>\n\nNo.", "reasoning_content": "Hm")",
      R"("content": "<think>\n\n</think>\n\nNo.", "reasoning_content": "Hm")",
      R"("content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No."}])"};
  for (const bool swift : {false, true}) {
    if (swift) use_swift();
    for (const char* name : {"qwen3", "chatml"}) {
      settings.template_name = name;
      for (const std::string& fields : spellings) {
        EXPECT_THAT(trained(row_of(std::string(kAsk) + R"(, {"role": "assistant", )" + fields + "}")),
                    EndsWith("assistant\n«<think>\nHm\n</think>\n\nNo.<|im_end|>\n»"))
            << fields;
      }
    }
  }
  EXPECT_THAT(marked(load_path(R"({"query": "q", "response": "a", "reasoning_content": "Hm"})").train),
              HasSubstr("«<think>\nHm\n</think>\n\na<"));
}

TEST_F(Messages, AMarkedAnswerIsContextOnly) {
  const auto answer = [](const std::string& text, const std::string& mark = R"("weight": 1)") {
    return std::string(kAsk) + R"(, {"role": "assistant", "content": ")" + text + "\", " + mark + "}";
  };
  for (const bool swift : {false, true}) {
    if (swift) use_swift();
    for (const char* mark : {R"("loss": false)", R"("weight": 0.00)", R"("label": false)", R"("loss_scale": 0)",
                             R"("train": "False")", R"("masked": true)"}) {
      EXPECT_THAT(trained(row_of(answer("bad", mark) + ", " + answer("good") + ", " + answer("worse", mark))),
                  AllOf(HasSubstr("assistant\nbad<|im_end|>\n<|im_start|>user"), HasSubstr("«good<|im_end|>\n»"),
                        EndsWith("assistant\nworse<|im_end|>\n")))
          << mark;
    }
    EXPECT_THAT(trained(row_of(answer("bad", R"("loss": 0)") + R"(, {"role": "assistant", "content": "good"})")),
                EndsWith("assistant\nbad«\ngood<|im_end|>\n»"));
    EXPECT_THAT(cause(row_of(answer("a", R"("weight": 0.5)"))), HasSubstr(R"("weight" is not 0 or 1)"));
    EXPECT_THAT(cause(row_of(answer("a"), R"(, "label": false)")), HasSubstr("no row can be used"));
  }
  settings = {.dir = dir.path(), .template_name = "glm4"};  // It learns an answer's end on the next prompt.
  const std::string text = trained(row_of(answer("bad", R"("loss": 0)") + ", " + answer("good")));
  EXPECT_EQ(text.substr(text.find("«")), "«\ngood<|endoftext|>»");
}

TEST_F(Messages, NeighboursStayApartAndASystemMessageKeepsItsPlace) {
  const std::string row = row_of(R"({"role": "user", "content": "one"}, {"role": "user", "content": "two"},
      {"role": "system", "content": "S"}, {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"})");
  for (const bool swift : {false, true}) {
    if (swift) use_swift();
    EXPECT_EQ(trained(row),
              "<|im_start|>user\none\ntwo<|im_end|>\n<|im_start|>system\nS<|im_end|>\n<|im_start|>assistant\n"
              "«a\nb<|im_end|>\n»");
  }
}

TEST_F(Messages, ANumberKeepsItsSpellingAndAPlaceholderIsText) {
  for (const std::string number : {"1.50", "1e3", "-0.0", "0.1234567890123456789012", "12345678901234567890123"}) {
    EXPECT_THAT(marked(load_path(R"({"instruction": "{x} {{content}} {date}", "output": )" + number + "}").train),
                EndsWith("\n{x} {{content}} {date}<|im_end|>\n<|im_start|>assistant\n«" + number + "<|im_end|>\n»"));
  }
}

TEST_F(Messages, AnAnswerInPartsIsNotCutToItsFirst) {
  const std::string row = R"({"instruction": "Count", "output": [1, 2, 3]})";
  EXPECT_THAT(cause(row), HasSubstr("is a list, not a text"));
  use_swift();
  EXPECT_THAT(cause(row), HasSubstr(R"(under the name "answers")"));
  settings.renamed_columns = {{"output", "answers"}};
  EXPECT_THAT(marked(load_path(row).train), HasSubstr("«1<"));
}

TEST_F(Messages, AnUndesirableAnswerIsNotLearnedInAnyFormat) {
  const std::string chat =
      R"({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "label": )";
  const Dataset listed = load(chat + "false}" + chat + "true}", R"("formatting": "sharegpt")");
  for (const Dataset& data : {listed, load_path("prompt,completion,label\nq,a,False\nq,a,True", "rows.csv")}) {
    EXPECT_EQ(data.train.count(), 1);
    EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("marked as not to be learned")));
  }
}

TEST_F(Messages, MediaAreNeverLeftOutOfARowThatIsKept) {
  const std::string answer = R"(, {"role": "assistant", "content": "A cat."})";
  for (const char* prompt :
       {R"({"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "What?"}]})",
        R"({"role": "user", "content": "What?", "images": ["a.png"]})"}) {
    EXPECT_THAT(cause(row_of(prompt + answer)), HasSubstr("only text is trained on"));
  }
  settings.datasets = {"set"};
  EXPECT_THAT(refusal(R"({"instruction": "<image>What?", "output": "A cat.", "images": ["a.png"]})"),
              HasSubstr("only text is trained on"));
}

TEST_F(Messages, AnEntryWithoutColumnsReadsAllOfARow) {
  EXPECT_THAT(marked(load(R"({"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"})").train),
              AllOf(HasSubstr("system\nS<"), HasSubstr("«b<"), HasSubstr("«d<")));
}

TEST_F(Messages, AnEmptyListOfToolsOpensASystemTurnAsInLlamaFactory) {
  const std::string row = R"({"instruction": "q", "output": "a", "tools": "[]"})";
  EXPECT_THAT(
      marked(load(row, R"("columns": {"prompt": "instruction", "response": "output", "tools": "tools"})").train),
      testing::StartsWith("<|im_start|>system\n<|im_end|>"));
  EXPECT_THAT(marked(load(row).train), testing::StartsWith("<|im_start|>user"));
}

TEST_F(Messages, AnAnswerWhosePromptIsNotFoundIsNotTrainedOn) {
  const std::string row = R"({"ask": "q", "output": "a"})" + numbered_rows(0, 1);
  const Dataset listed = load(row);
  for (const Dataset& data : {listed, load_path(row)}) {
    EXPECT_EQ(data.tally.unreadable, 1);
    EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("it has no prompt")));
  }
  EXPECT_THAT(cause(row_of(kAsk, R"(, "chosen": "a", "rejected": "b")")), HasSubstr("preference pair"));
}

TEST_F(Messages, PretrainingTakesAllOfAConversation) {
  const std::string row = R"({"system": "S", "history": [["a", "b"]], "query": "c", "response": "d"})";
  settings.task = Task::kPretrain;
  EXPECT_THAT(texts(load_path(row).train), ElementsAre(testing::StartsWith("S\na\nb\nc\nd<|")));
  use_swift();
  settings.use_chat_template = false;
  EXPECT_THAT(texts(load_path(row + R"({"system": "", "query": "c", "response": "d"})").train),
              ElementsAre(testing::StartsWith("S\na\nb\nc\nd<|"), testing::StartsWith("cd<|")));
  settings.task = Task::kChat;
  EXPECT_THAT(load_path(row).warnings, ElementsAre(HasSubstr("only the last prompt and answer")));
}

TEST_F(Messages, OfAPromptAndACompletionOnlyTheCompletionIsLearned) {
  EXPECT_THAT(marked(load_path(R"({"completion": [{"role": "assistant", "content": "d"}], "prompt": [
      {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]})")
                         .train),
              AllOf(HasSubstr("assistant\nb<|im_end|>\n<|im_start|>user\nc"), EndsWith("«d<|im_end|>\n»")));
}

TEST_F(Messages, NoNamedTemplateLosesAText) {
  EXPECT_TRUE(rc::check([&] {
    settings.rules = *rc::gen::element(DataRules::kLlamaFactory, DataRules::kSwift);
    const std::vector<ChatTemplate>& table = known_templates(settings.rules);
    const ChatTemplate& chat = table[*rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, table.size()))];
    RC_PRE(!chat.last_turn_only && !chat.signature.empty());  // Those without one have no markers.
    settings.template_name = chat.name;
    const bool has_tools = chat.tool_style != ToolStyle::kNone;
    Conversation conversation;
    int count = 0;
    const auto word = [&count] { return "w" + std::to_string(count++) + "w"; };
    conversation.messages.push_back(user_message(word()));
    for (const int kind : *rc::gen::container<std::vector<int>>(6, rc::gen::element(0, 1, 2, 3, 4))) {
      Message& message = conversation.messages.emplace_back(assistant_message(word()));
      if (kind == 0) message.role = kUserRole;
      if (kind == 1) message.role = kSystemRole;
      if (kind == 2) message.reasoning = word();
      if (kind != 3 || !has_tools) continue;
      message.calls = {{word(), R"({"k": ")" + word() + "\"}"}};
      conversation.messages.push_back({.role = kToolRole, .text = word()});
    }
    conversation.messages.push_back(assistant_message(word()));
    const std::string text = tokenizer.decode(RowEncoder(settings, tokenizer, model, 4096).encode(conversation)[0].ids);
    for (int at = 0; at < count; ++at) RC_ASSERT(contains(text, "w" + std::to_string(at) + "w"));
    RC_ASSERT(!contains(text, "ww"));
  }));
}

TEST(Transcripts, HaveAllOfARowInTheFormOfTransformers) {
  const std::string row = R"({"system": "S", "tools": "{'name': 'f'}", "chat_template_kwargs": {"effort": "low"},
      "conversations": [{"from": "context", "value": "C"}, {"from": "human", "value": "a", "name": "Ann"},
      {"from": "human", "value": "b"}, {"from": "gpt", "value": "Wait", "thinking": "Hm", "weight": 0, "plan": [1]},
      {"from": "function_call", "value": {"id": "x", "name": "f", "arguments": "{\"n\":1}"}, "weight": 0},
      {"from": "observation", "value": "7", "tool_call_id": "x"}]})";
  const Transcript transcript = transcribe(row);
  EXPECT_EQ(nlohmann::json::parse(transcript.messages), nlohmann::json::parse(R"([{"role": "system", "content": "S"},
      {"role": "context", "content": "C"}, {"role": "user", "content": "a", "name": "Ann"}, {"role": "user", "content": "b"},
      {"role": "assistant", "content": "Wait", "reasoning_content": "Hm", "plan": [1],
       "tool_calls": [{"id": "x", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]},
      {"role": "tool", "content": "7", "tool_call_id": "x"}])"));
  EXPECT_EQ(transcript.tools, R"([{"type": "function", "function": {"name": "f"}}])");
  EXPECT_EQ(transcript.arguments, R"({"effort": "low"})");
  const std::optional<bool> unset;
  EXPECT_THAT(transcript.loss, ElementsAre(unset, unset, unset, unset, false, unset));
  EXPECT_THAT(transcribe(row, {.joins_neighbours = true}).messages, HasSubstr(R"("a\nb")"));
}

TEST(Transcripts, LoseArrowsNullsAndKeepRealOnes) {
  const std::string tools =
      R"(, "tools": [{"name": "f", "parameters": {"properties": {"a": {"default": null}, "b": {}}}}])";
  const Transcript clean =
      transcribe(with_call(R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": null}}]})", tools));
  EXPECT_THAT(clean.messages, HasSubstr(R"({"a": null})"));
  EXPECT_THAT(clean.tools, HasSubstr(R"({"default": null})"));

  const Transcript padded =
      transcribe(R"({"messages": [{"role": "user", "content": "Go", "tool_calls": null, "name": null},
      {"role": "assistant", "content": null, "name": null,
       "tool_calls": [{"id": null, "name": "f", "arguments": {"a": {"x": 1, "y": null}, "b": null, "c": null}}]}],
      "tools": [{"name": "f", "parameters": {"properties": {"a": {"default": null}, "b": {}, "c": null}}}]})");
  EXPECT_THAT(padded.messages, AllOf(HasSubstr(R"("arguments": {"a": {"x": 1}})"), Not(HasSubstr("null"))));
  EXPECT_THAT(padded.tools, HasSubstr(R"({"a": {}, "b": {}})"));
}

TEST(AgentTemplate, GivesATemplateAFormatForToolsOrSaysWhyNot) {
  DataSettings settings{.rules = DataRules::kSwift};
  settings.agent_template = "hermes";
  ChatTemplate chat = *find_template(DataRules::kSwift, "gemma");
  apply_agent_template(settings, chat);
  EXPECT_EQ(chat.tool_style, ToolStyle::kHermes);
  EXPECT_EQ(chat.observation.at(0).text,
            "<start_of_turn>user\n<tool_response>\n{x}\n</tool_response><end_of_turn>\n<start_of_turn>model\n");
  check_agent_template(settings, R"({"name": <function-name>, "arguments": <args-json-object>})");
  EXPECT_THAT(test::refusal([&] { check_agent_template(settings, "[INST]"); }), HasSubstr("name a `template` too"));
  settings.agent_template = "llama3";
  EXPECT_THAT(test::refusal([&] { apply_agent_template(settings, chat); }), HasSubstr("needs the markers"));
  settings.agent_template = "react_en";
  EXPECT_THAT(test::refusal([&] { apply_agent_template(settings, chat); }), HasSubstr("one of: hermes, llama3"));
}

}  // namespace
}  // namespace shardfit::data_test
