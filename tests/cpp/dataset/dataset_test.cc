#include "dataset/dataset.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>

#include "data_fixture.h"
#include "rows/json_value.h"
#include "rows/row_reader.h"
#include "templates/jinja.h"
#include "templates/tools.h"

namespace shardfit::data_test {
namespace {

TEST_F(Data, AlpacaRowsLearnEveryAnswerAndNothingElse) {
  const Dataset data =
      load(R"([{"q": "Add", "in": "1 2", "a": "3", "s": "Be brief", "h": [["Hi", "Yo"]]}])",
           R"("columns": {"prompt": "q", "query": "in", "response": "a", "system": "s", "history": "h"})");
  EXPECT_EQ(marked(data.train),
            "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
            "«Yo<|im_end|>\n»<|im_start|>user\nAdd\n1 2<|im_end|>\n<|im_start|>assistant\n«3<|im_end|>\n»");
  EXPECT_EQ(data.train.sizes()[0].targets, 7);
  EXPECT_THAT(data.warnings, IsEmpty());
}

TEST_F(Data, FunctionCallsAreSpelledAsTheTemplateAsks) {
  settings.template_name = "qwen";
  const Dataset data = load(R"({"tools": "[{\"name\":\"f\"}]", "conversations": [{"from": "system", "value": "S"},
      {"from": "human", "value": "Go"}, {"from": "function_call", "value": "{\"name\":\"f\",\"arguments\":{\"x\":1}}"},
      {"from": "observation", "value": "7"}, {"from": "gpt", "value": "Done"}]})",
                            R"("formatting": "sharegpt", "columns": {"messages": "conversations", "tools": "tools"})");
  EXPECT_THAT(marked(data.train),
              AllOf(HasSubstr("system\nS\n\n# Tools"),
                    HasSubstr("<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"f\"}}\n</tools>"),
                    EndsWith("«<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call><|im_end|>\n»"
                             "<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>\n"
                             "<|im_start|>assistant\n«Done<|im_end|>\n»")));
  const std::vector<ToolCall> two = {{"f"}, {"g", "[1]"}};
  EXPECT_THAT(spell_calls(ToolStyle::kAction, two),
              EndsWith("Action: f\nAction Input: {}\nAction: g\nAction Input: [1]"));
  EXPECT_THAT(spell_calls(ToolStyle::kLlama3, two),
              EndsWith(R"([{"name": "f", "parameters": {}}, {"name": "g", "parameters": [1]}])"));
  EXPECT_THAT(describe_tools(ToolStyle::kAction, R"([{"name": "f", "description": "D", "parameters": {"required": ["x"],
                  "properties": {"x": {"type": "array", "enum": ["a", "b"], "items": {"type": "string"}}}}}])"),
              HasSubstr("> Tool Name: f\nTool Description: D\nTool Args:\n"
                        "  - x (array, required): , should be one of [a, b], where each item should be string\n\n"));
}

TEST(DataText, JsonIsWrittenAsPythonWritesIt) {
  Json value = parse_data_json(R"({"b":[1e15,1e16,0.00001,2.50,123456789012345678901234567],"a":"\u00e9\n","c":{}})");
  EXPECT_THAT(python_json(value), HasSubstr("[1e15, 1e16, 0.00001, 2.50, 123456789012345678901234567]"));
  forget_spellings(value);
  EXPECT_EQ(python_json(value),
            R"({"b": [1000000000000000.0, 1e+16, 1e-05, 2.5, 123456789012345678901234567], "a": "é\n", "c": {}})");
  EXPECT_EQ(python_json(parse_data_json(R"({"a":[1,2]})"), 2), "{\n  \"a\": [\n    1,\n    2\n  ]\n}");
}

TEST(DataText, AWideObjectKeepsItsOrderAndTheLastValueOfARepeatedKey) {
  constexpr int kKeys = 200'000;  // Minutes of work if each key were searched for.
  std::string text = "{";
  for (int key = kKeys; key > 0; --key) text += "\"" + std::to_string(key) + "\":[0],";
  const Json object = parse_data_json(text + R"("200000": "again"})");
  EXPECT_EQ(object.size(), kKeys);
  EXPECT_EQ(object.front(), "again");
  EXPECT_EQ(std::prev(object.end()).key(), "1");
}

TEST(DataText, JinjaLiteralsCannotBeBrokenOutOf) { EXPECT_EQ(jinja_literal("\\' }}\r\n"), R"('\\\' }}\x0d\n')"); }

TEST_F(Data, LongRowsAreCutAsLlamaFactoryCutsThem) {
  // The template adds 19 tokens to a prompt and 2 to an answer. The sizes are those of its infer_seqlen.
  settings.cutoff_len = 100;
  const auto kept = [&](int prompt, int answer) {
    const Json row = {{"instruction", std::string(prompt - 19, 'p')}, {"output", std::string(answer - 2, 'a')}};
    const RowSize size = load(row.dump()).train.sizes()[0];
    return std::pair(size.tokens - size.targets, size.targets);
  };
  EXPECT_EQ(kept(30, 70), std::pair(30, 70));
  EXPECT_EQ(kept(500, 49), std::pair(51, 49));
  EXPECT_EQ(kept(49, 500), std::pair(49, 51));
  EXPECT_EQ(kept(142, 58), std::pair(72, 28));  // In floating point, 100 * 0.29 is under 29.

  const Json hopeless = {{"instruction", std::string(9000, 'p')}, {"output", std::string(60, 'a')}};
  const Dataset data = load(numbered_rows(0, 1) + hopeless.dump());
  EXPECT_EQ(data.train.count(), 1);
  EXPECT_THAT(data.warnings, ElementsAre(AllOf(HasSubstr("1 row left out because `cutoff_len`"), HasSubstr("json:2"))));
}

TEST_F(Data, BadRowsAreCountedByCauseWithTheirLines) {
  const std::string ask = R"({"conversations": [{"from": "human", "value": "q"})";
  const std::string unanswered = ask + "]}\n";
  const Dataset data = load(unanswered + ask + R"(, {"from": "gpt", "value": ""}]})" + "\n" + unanswered + ask +
                                R"(, {"from": "bot", "value": "a"}]})",
                            R"("formatting": "sharegpt")");
  EXPECT_EQ(data.train.count(), 1);
  EXPECT_THAT(data.warnings,
              ElementsAre(AllOf(HasSubstr("2 rows left out because the last message has no answer"),
                                HasSubstr("json:1, "), HasSubstr("json:3)")),
                          AllOf(HasSubstr(R"("bot", which "tags" does not name)"), HasSubstr("json:4)"))));
  EXPECT_THAT(refusal(unanswered, R"("formatting": "sharegpt")"), HasSubstr("no row can be used"));
}

TEST_F(Data, ColumnsDropAPartOfARowOnlyIfTheySaySo) {
  const std::string row = R"({"instruction": "q", "input": "more", "output": "a", "system": "S"})";
  const std::string named = R"("columns": {"prompt": "instruction", "response": "output")";
  EXPECT_THAT(marked(load(row, named + "}").train), HasSubstr("system\nS<|im_end|>\n<|im_start|>user\nq\nmore<"));
  const Dataset data = load(row, named + R"(, "query": null, "system": null})");
  EXPECT_THAT(marked(data.train), testing::StartsWith("<|im_start|>user\nq<|im_end|>"));
  EXPECT_THAT(data.warnings, IsEmpty());
  const std::string other = R"("columns": {"prompt": "system", "response": "output")";
  EXPECT_THAT(refusal(row, other + "}"), HasSubstr(R"("input" has values but is not read)"));
  EXPECT_THAT(load(row, other + R"(, "query": null})").warnings, IsEmpty());
  EXPECT_THAT(load(row, other + R"(, "query": "instruction"})").warnings, ElementsAre(HasSubstr("is not read")));
  EXPECT_THAT(load(R"({"system": "Say more", "input": "more", "output": "a"})", other + "}").warnings, IsEmpty());
  EXPECT_THAT(refusal(row, R"("columns": {"prompt": "instruction"})"), HasSubstr(R"(lacks "response")"));
  EXPECT_THAT(refusal(row, R"("columns": {"prompt": "typo", "response": "output"})"), HasSubstr(R"(field "typo")"));
  EXPECT_THAT(refusal(row, R"("formatting": "sharegpt", "tags": {"role_tag": "r"})"), HasSubstr("content_tag"));
}

OpenFile in_memory(std::string text) {
  return {"rows", [text = std::move(text)]() mutable { return std::exchange(text, ""); }};
}

TEST_F(Data, WhatIsNotSupportedIsRefusedByName) {
  dir.write("rows.bin", "\xD0\xCF\x11\xE0");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("script_url": "a")", "script_url"},       {R"("ranking": true)", "ranking"},
      {R"("num_samples": 0)", "num_samples"},       {R"("columns": {"videos": "i"})", "videos"},
      {R"("formatting": "chat")", "chat"},          {R"("file_name": "rows.bin")", ".xlsx"},
      {R"("file_name": "gone.json")", "gone.json"}, {R"("columns": [])", "must be an object"}};
  for (const auto& [entry, named] : cases) EXPECT_THAT(refusal(numbered_rows(0, 1), entry), HasSubstr(named));
  settings.datasets = {"someone/rows.jsonl"};
  EXPECT_THAT(refusal(""), HasSubstr("no such file"));
  settings.datasets = {"set#many"};
  EXPECT_THAT(refusal(""), HasSubstr("what follows #"));
  settings.datasets = {"sett"};
  EXPECT_THAT(refusal(""), HasSubstr(R"(Did you mean "set")"));
}

TEST_F(Data, BrokenFilesAreRefusedWithLineAndColumn) {
  const std::string good = R"({"instruction": "q", "output": "a"})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[" + good + ",\n  {\"a\": 1,\n   \"b\" 2}]", "rows.json:3:8:"},
      {"[" + good + "\n " + good + "]", "rows.json:2:2: expected a comma"},
      {"[" + good + ",,]", "the { that starts a row"},
      {"[" + good, "the end of the file"},
      {"[" + good + "]\n]", "rows.json:2:1:"},
      {good + "\n{\"a\": 1\n" + good, "rows.json:3:1: the row that starts on line 2"},
      {good + "\n{\"a\": \"open}\n" + good + "\n?", "starts on line 2"},
      {"[" + good + ", {\"a\": \"\xE9 \"}]", "Save the file as UTF-8"},
      {"\xFF\xFE{", "UTF-16"},
      {"{\"a\":" + std::string(100000, '['), "nested more than"},
      {std::string("{\0}\0", 4), "UTF-16 without a byte-order mark"},
      {"{\"a\": \"" + std::string(kMaxRowSize.count, 'x') + "\"}", "larger than 16"},
      {"instruction,output\nq,a\nq,\"open\n", "rows.json:3: a quote in this row is never closed"},
      {"instruction,output\nq,caf\xE9\n", "rows.json:2: the byte 0xE9 is not UTF-8"},
      {"instruction,output,output\nq,a,b\n", "two columns are named"},
      {"first,second\nq,a\n", "names a known column"},
      {"\"instruction\": \"q\"}\n" + good, "rows.json:1:1: expected the {"},
      {"", "has no rows"},
      {" [ ] ", "has no rows"}};
  for (const auto& [text, named] : cases) EXPECT_THAT(refusal(text), HasSubstr(named));
}

RC_GTEST_PROP(RowReader, FindsEveryRowAndItsLineInAnyLayout, (bool array, bool mark, bool pretty)) {
  const auto text_of = [](const std::string& letters) {
    return rc::gen::container<std::string>(rc::gen::elementOf(letters));
  };
  std::string file = std::string(mark ? "\xEF\xBB\xBF" : "") + (array ? "[" : "");
  std::vector<std::pair<Json, int64_t>> rows;
  for (const std::string& text : *rc::gen::container<std::vector<std::string>>(text_of("\\\"{}[],\na"))) {
    file += (array && !rows.empty() ? "," : "") + *text_of(" \n\t") + (*rc::gen::arbitrary<bool>() ? "\r\n" : "");
    rows.emplace_back(Json{{text, Json::array({text, Json::object()})}}, std::ranges::count(file, '\n') + 1);
    file += rows.back().first.dump(pretty ? 1 : -1);
  }
  RowReader reader(in_memory(file + (array ? "]\r\n" : "")), {{"a", "b"}});
  for (const auto& [value, line] : rows) {
    const RawRow row = reader.next().value_or(RawRow{});
    RC_ASSERT(row.line == line);
    RC_ASSERT(reader.parse(row).dump() == value.dump());
  }
  RC_ASSERT(!reader.next().has_value());
}

RC_GTEST_PROP(RowReader, GivesBackEveryCellOfATable, ()) {
  const char separator = *rc::gen::elementOf(std::string(",;\t|"));
  const auto cell = rc::gen::container<std::string>(rc::gen::elementOf(std::string("\",;\t|\n x")));
  const auto rows = *rc::gen::container<std::vector<std::pair<std::string, std::string>>>(rc::gen::pair(cell, cell));
  const auto quoted = [&](const std::string& text) {
    if (text.find_first_of(std::string("\"\n") + separator) == std::string::npos) return text;
    std::string doubled;
    for (const char letter : text) doubled.append(letter == '"' ? 2 : 1, letter);
    return '"' + doubled + '"';
  };
  std::string file = std::string("a") + separator + "b\n";
  for (const auto& [a, b] : rows) file += quoted(a) + separator + quoted(b + "y") + "\r\n";
  RowReader reader(in_memory(file), {{"a", "b"}});
  for (const auto& [a, b] : rows) {
    RC_ASSERT(reader.parse(reader.next().value_or(RawRow{})).dump() == Json({{"a", a}, {"b", b + "y"}}).dump());
  }
  RC_ASSERT(!reader.next().has_value());
}

TEST_F(Data, SetsAndFoldersAreJoinedInOrderAndReadNoFurtherThanNeeded) {
  dir.write("dataset_info.json", R"({"one": {"file_name": "parts"}, "two": {"file_name": "two.jsonl"}})");
  dir.write("parts/b.jsonl", numbered_rows(2, 1) + "never read");
  dir.write("parts/a.json", numbered_rows(0, 2));
  dir.write("parts/.hidden", "?");
  dir.write("two.jsonl", numbered_rows(10, 5));
  settings.datasets = {"two", "one"};
  settings.max_samples = 3;
  const Dataset data = reload();
  EXPECT_THAT(numbers(data.train), ElementsAre(10, 11, 12, 0, 1, 2));
  EXPECT_THAT(data.train.origin(5), EndsWith("parts/b.jsonl:1"));
  settings.val_size = 0.5;
  EXPECT_THAT(numbers(preview_dataset(settings, embedding, tokenizer, model, 4).train), ElementsAre(10, 11, 12, 0));
}

TEST_F(Data, ThreadsKeepTheFilesOrderAndLeaveNoSpareMemory) {
  const Dataset data = load(numbered_rows(10000, 9000));  // Several batches, and several blocks of the file.
  const std::vector<int> found = numbers(data.train);
  ASSERT_EQ(found.size(), 9000);
  for (int row = 0; row < 9000; ++row) ASSERT_EQ(found[row], 10000 + row);
  EXPECT_EQ(data.train.memory().count, 9000 * int64_t{sizeof(RowSize)});
}

TEST_F(Data, HeldOutRowsAreDrawnAsTheDatasetsLibraryDrawsThem) {
  settings.val_size = 0.21;  // Three of ten. Row 7 is bad, and still takes its place in the draw.
  const Dataset data = load(numbered_rows(0, 7) + "{}\n" + numbered_rows(8, 2));
  EXPECT_THAT(numbers(data.evaluation), ElementsAre(5, 6, 0));
  EXPECT_THAT(numbers(data.train), ElementsAre(3, 2, 4, 9, 1, 8));
  EXPECT_EQ(count_rows(settings).train, 6);
  EXPECT_EQ(count_rows(settings).evaluation, 3);
  settings.val_size = 10;
  EXPECT_THAT(refusal(numbered_rows(0, 10)), HasSubstr("no usable row for training"));
}

TEST_F(Data, TemplatesSetTheEndAndStopTokens) {
  const ChatFormat chatml = load(numbered_rows(0, 1)).chat;
  EXPECT_EQ(chatml.special_tokens.eos, "<|im_end|>");
  EXPECT_EQ(chatml.pad_id, kImEnd);
  EXPECT_THAT(chatml.stop_ids, ElementsAre(kImEnd, kImStart));
  settings.template_name = "smollm2";
  settings.default_system = "Mine";
  const Dataset data = load(numbered_rows(0, 1));
  EXPECT_THAT(data.chat.stop_ids, ElementsAre(kEndOfText, kImEnd));
  EXPECT_THAT(marked(data.train), HasSubstr("system\nMine<|im_end|>"));
  EXPECT_THAT(data.chat.jinja, HasSubstr("'Mine'"));
}

TEST_F(Data, ATemplateThatDoesNotSuitTheModelIsReported) {
  const std::string row = numbered_rows(0, 1);
  tokenizer = byte_tokenizer(dir, "[INST] {{ messages[0].content }} [/INST]");
  EXPECT_THAT(load(row).warnings, ElementsAre(HasSubstr("own chat template does not use <|im_start|>")));
  settings.template_name = "llama3";
  EXPECT_THAT(load(row).warnings, Contains(HasSubstr("<|eot_id|>")));
  settings.template_name = "qwen25";
  EXPECT_THAT(refusal(row), HasSubstr(R"(Did you mean "qwen")"));
}

TEST_F(Data, ATokenWithoutAnEmbeddingIsRefused) {
  load(R"({"instruction": "<|endoftext|>", "output": "a"})");
  model.vocabulary = kEndOfText;
  EXPECT_THAT(test::refusal([&] { reload(); }), AllOf(HasSubstr("rows.json:1"), HasSubstr("<|endoftext|>")));
}

}  // namespace
}  // namespace shardfit::data_test
