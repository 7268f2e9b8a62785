// Row formats, draws, packing and the token cache.
#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <thread>

#include "data_fixture.h"
#include "dataset/packing.h"
#include "dataset/steps.h"
#include "dataset/token_cache.h"
#include "dataset/token_file.h"

namespace shardfit::data_test {
namespace {

namespace fs = std::filesystem;

TEST_F(Data, EverySpellingOfAConversationGivesTheSameRow) {
  const std::vector<std::string> spellings = {
      R"({"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 42, "text": "extra"})",
      R"({"System_Prompt": "S", "history": "[('a', 'b')]", "Question": "c\nd", "answers": ["42", "other"]})",
      R"({"system": "S", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c\nd", "bot": "42"}]})",
      R"({"conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "a"}, {"from": "gpt", "value": "b"},
                            {"from": "human", "value": "c\nd"}, {"from": "gpt", "value": "42"}]})",
      R"({"system": "loses", "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "a"},
          {"role": "assistant", "content": [{"type": "text", "text": "b"}]}, {"role": "user", "content": "c\n"},
          {"role": "user", "content": "d"}, {"role": "assistant", "content": "42"}]})",
      R"csv(system,messages
S,"[{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'},
    {'role': 'user', 'content': 'c\nd'}, {'role': 'assistant', 'content': '42', 'loss': None}]")csv"};
  for (const bool swift : {false, true}) {
    if (swift) use_swift();
    for (const std::string& row : spellings) {
      const Dataset data = load_path(row);
      EXPECT_EQ(marked(data.train),
                "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«b<|im_end|>\n»"
                "<|im_start|>user\nc\nd<|im_end|>\n<|im_start|>assistant\n«42<|im_end|>\n»")
          << row;
      EXPECT_THAT(data.warnings, IsEmpty());
    }
  }
}

TEST_F(Data, FieldsThatAreUnknownOrAmbiguousAreNamedAndCanBeRenamed) {
  use_swift();
  const std::string row = R"({"problem": "q", "solution": "long", "answer": "short"})";
  EXPECT_THAT(test::refusal([&] { load_path(row); }),
              AllOf(HasSubstr(R"("answer" and "solution")"), HasSubstr("--columns")));
  EXPECT_THAT(test::refusal([&] { load_path(R"({"ask": "q"})"); }), HasSubstr(R"(the row has "ask")"));
  settings.renamed_columns = {{"solution", "response"}, {"ask", "query"}};
  EXPECT_THAT(marked(load_path(row).train), HasSubstr("«long"));
  EXPECT_THAT(marked(load_path("Ask;solution\nq;a").train), HasSubstr("user\nq<"));
  settings.strict = true;
  EXPECT_THAT(test::refusal([&] { load_path(row + "\n{}"); }), AllOf(HasSubstr("jsonl:2"), HasSubstr("`strict`")));
}

TEST_F(Data, TheTextThatAQueryIsAboutIsReadOrNamed) {
  const std::string dolly = R"({"instruction": "q", "context": "The document", "response": "a"})";
  EXPECT_THAT(refusal(dolly, R"("columns": {"prompt": "instruction", "response": "response"})"),
              HasSubstr(R"("query": "context")"));
  EXPECT_THAT(
      load(dolly, R"("columns": {"prompt": "instruction", "query": "context", "response": "response"})").warnings,
      IsEmpty());
  const Dataset data = load_path(dolly + R"(
      {"query": "Summarise", "input": "The document", "response": "ok"}
      {"question": "Is 15 odd?", "input": "5", "context": ["One", "Two"], "answer": "a"}
      {"query": "q", "input": "", "context": " ", "response": "a"}
      {"context": "Lost", "prompt": "q", "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})");
  EXPECT_THAT(texts(data.train),
              ElementsAre(HasSubstr("user\nq\nThe document<"), HasSubstr("user\nSummarise\nThe document<"),
                          HasSubstr("user\nIs 15 odd?\n5\nOne\nTwo<"), HasSubstr("user\nq<"), HasSubstr("user\nq<")));
  EXPECT_THAT(data.warnings, ElementsAre(AllOf(HasSubstr(R"(1 row "context" is not read)"), HasSubstr("jsonl:5)"))));
}

TEST_F(Data, AQuoteThatJoinsRowsIsReported) {
  const std::string joined = "c\t\"open\nd\te\nf\t5\"\n";
  EXPECT_THAT(test::refusal([&] { load_path("query\tresponse\na\tb\n" + joined, "rows.tsv"); }),
              AllOf(HasSubstr("each look like a row"), HasSubstr("tsv:3:")));
  for (const char* quoted : {"query\tresponse\na\t\"b\"\n", "\"query\"\tresponse\na\tb\n"}) {
    const Dataset data = load_path(quoted + joined, "rows.tsv");
    EXPECT_THAT(marked(data.train, 1), HasSubstr("«open\nd\te\nf\t5<"));
    EXPECT_THAT(data.warnings, ElementsAre(AllOf(HasSubstr("each look like a row"), HasSubstr("tsv:3)"))));
  }
  EXPECT_THAT(load_path("query\tresponse\na\t\"two\nlines\"\n", "rows.tsv").warnings, IsEmpty());
  EXPECT_THAT(load_path("query,response\na,\"Dear all\nYes, we can\"\n", "rows.csv").warnings, IsEmpty());
}

TEST_F(Data, QuotedTextIsNeverTakenForStructure) {
  const Dataset table = load_path("query,response\nA header?,\"Like this:\ninstruction,input,output\nand so on\"\n");
  EXPECT_THAT(marked(table.train), HasSubstr("«Like this:\ninstruction,input,output\nand so on<"));
  EXPECT_THAT(table.warnings, IsEmpty());
  EXPECT_THAT(
      texts(load_path(R"({'instruction': "it's", 'output': 'use }'} {'instruction': '[', 'output': 'a \' and a "'})")
                .train),
      ElementsAre(HasSubstr("\nuse }<"), HasSubstr("\na ' and a \"<")));
}

TEST_F(Data, OpenAiToolCallsAreRead) {
  settings.template_name = "qwen";
  const std::string row = R"({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
      {"role": "user", "content": "Go"}, {"role": "assistant", "content": null, "tool_calls": [
        {"id": "x", "function": {"name": "f", "arguments": {"n": 1}}}, {"id": "y", "function": {"name": "f", "arguments": {}}}]},
      {"role": "tool", "tool_call_id": "x", "content": "one"}, {"role": "tool", "tool_call_id": "y", "content": "two"},
      {"role": "assistant", "content": "Done"}]})";
  const auto calls =
      AllOf(HasSubstr("«<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>\n<tool_call>\n"),
            HasSubstr("<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"),
            HasSubstr("# Tools"));
  const std::string entry = R"("formatting": "openai", "columns": {"messages": "messages", "tools": "tools"}, "tags": {
      "role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant", "observation_tag": "tool"})";
  EXPECT_THAT(marked(load(row, entry).train), calls);
  EXPECT_THAT(
      marked(load(R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})", entry)
                 .train),
      HasSubstr("system\ndetailed thinking off<"));
  EXPECT_THAT(marked(load_path(row).train), calls);
  use_swift();
  EXPECT_THAT(marked(load_path(row).train), calls);
}

TEST_F(Data, ProseIsNotTakenForATable) {
  settings.task = Task::kPretrain;
  const std::string prose = "Question, answer, and more\nText\n\n[1] A note\nThe end";
  EXPECT_THAT(texts(load_path(prose, "book").train),
              ElementsAre("Question, answer, and more<|im_end|>", "Text<|im_end|>", "[1] A note<|im_end|>",
                          "The end<|im_end|>"));
  for (const char* file : {"id,text\n1,\"a, b\"", "text\na, b", R"(["a, b"])", R"({"text": "a, b"})"}) {
    EXPECT_THAT(texts(load_path(file, "rows.txt").train), ElementsAre("a, b<|im_end|>")) << file;
  }
  EXPECT_THAT(test::refusal([&] { load_path("id,body\n1,a\n2,b", "rows.csv"); }), HasSubstr("name it .txt"));
}

TEST_F(Data, PretrainingTextsAreJoinedAThousandAtATimeAndCutIntoBlocks) {
  settings.task = Task::kPretrain;
  settings.packing = settings.packing_written = true;
  settings.cutoff_len = 8;
  std::string lines;
  for (int i = 0; i < 1000; ++i) lines += "ab\n";
  const Dataset data = load_path(lines + "0123456789");
  ASSERT_EQ(data.train.count(), 3000 / 7 + 1);
  EXPECT_EQ(texts(data.train)[1], "b<|im_end|>ab<|im_end|>ab");
  EXPECT_EQ(texts(data.train).back(), "0123456");
  EXPECT_THAT(data.train.origin(1), EndsWith(":3"));
  EXPECT_THAT(data.notes, Contains(HasSubstr("left out: 8 tokens")));
  EXPECT_EQ(texts(preview_dataset(settings, embedding, tokenizer, model, 2).train)[1], texts(data.train)[1]);
  EXPECT_THAT(test::refusal([&] { load_path("ab"); }), HasSubstr("do not fill one block of 7"));
}

TEST_F(Data, TheModelsPositionsBoundTheCutoff) {
  const std::string row = Json{{"query", "q"}, {"response", std::string(200, 'a')}}.dump();
  settings.cutoff_len = 0;
  model.max_positions = 100;
  EXPECT_EQ(load_path(row).train.sizes()[0].tokens, 100);
  model.position_limit = 50;
  const Dataset data = load_path(row);
  EXPECT_EQ(data.train.sizes()[0].tokens, 50);
  EXPECT_THAT(data.notes, AllOf(Contains(HasSubstr("lowered from 100 to 50")), Contains(HasSubstr("rows.jsonl:1"))));
}

// The expected orders were printed by NumPy and the datasets library, called as LLaMA-Factory calls them.
TEST_F(Data, SetsAreSampledAndMixedAsInLlamaFactory) {
  const std::string a = dir.write("a", numbered_rows(0, 10));
  const std::string b = dir.write("b", numbered_rows(20, 4));
  const auto mixed = [&](Mixing mixing, std::vector<double> shares) {
    settings.datasets = {a, b};
    settings.mixing = mixing;
    settings.interleave_probabilities = std::move(shares);
    return numbers(reload().train);
  };
  EXPECT_THAT(mixed(Mixing::kInterleaveUnder, {}), ElementsAre(0, 20, 1, 21, 2, 22, 3, 23));
  EXPECT_THAT(mixed(Mixing::kInterleaveOver, {}),
              ElementsAre(0, 20, 1, 21, 2, 22, 3, 23, 4, 20, 5, 21, 6, 22, 7, 23, 8, 20, 9, 21));
  EXPECT_THAT(mixed(Mixing::kInterleaveUnder, {0.7, 0.3}), ElementsAre(20, 0, 21, 1, 2, 22, 23));
  EXPECT_THAT(mixed(Mixing::kInterleaveOver, {0.7, 0.3}),
              ElementsAre(20, 0, 21, 1, 2, 22, 23, 20, 3, 4, 5, 21, 6, 22, 7, 8, 9));
  EXPECT_THAT(test::refusal([&] {
                mixed(Mixing::kInterleaveOver, {1, 0});
              }),
              HasSubstr("before data set 2 is used up"));

  dir.write("dataset_info.json",
            R"({"a": {"file_name": "a", "num_samples": 4}, "b": {"file_name": "b", "num_samples": 7}})");
  settings.mixing = Mixing::kConcatenate;
  settings.datasets = {"a", "b"};
  settings.evaluation_datasets = {dir.write("c", numbered_rows(30, 2))};
  const Dataset data = reload();
  EXPECT_THAT(numbers(data.train), ElementsAre(8, 1, 5, 0, 21, 20, 23, 22, 22, 23, 20));
  EXPECT_THAT(numbers(data.evaluation), ElementsAre(30, 31));
  EXPECT_EQ(count_rows(settings).train, 11);
}

// The expected orders were printed by ms-swift 4.6's load_dataset and its batch sampler.
TEST_F(Data, SetsAreSampledSplitAndShuffledAsInSwift) {
  use_swift();
  const std::string a =
      dir.write("a", numbered_rows(0, 7) + R"({"messages": [{"role": "nobody"}]})" + numbered_rows(8, 2));
  const std::string b = dir.write("b", numbered_rows(20, 4));
  settings.shuffle_on_load = true;
  settings.datasets = {a};
  const std::vector<int> order = numbers(reload().train);
  EXPECT_THAT(order, ElementsAre(1, 6, 9, 0, 3, 5, 8, 2, 4));
  std::vector<int> first_batch;
  for (const int64_t row : StepSchedule({.rows_per_rank = 4, .drop_uneven = true}, 9, 1).rows_of(0))
    first_batch.push_back(order.at(row));
  EXPECT_THAT(first_batch, ElementsAre(8, 3, 1, 2));

  settings.datasets = {a + "#5", b + "#10"};
  settings.val_size = 0.3;
  EXPECT_THAT(numbers(reload().train), ElementsAre(22, 21, 9, 8, 23, 23, 3, 6, 21, 23, 22, 21, 22));
  EXPECT_THAT(numbers(reload().evaluation), ElementsAre(1, 20));
  settings.datasets = {a + "#5", b + "#6"};
  settings.shuffle_on_load = false;
  EXPECT_THAT(numbers(reload().train), ElementsAre(0, 1, 2, 3, 20, 21, 22, 20, 21));
  EXPECT_THAT(numbers(reload().evaluation), ElementsAre(9, 23));

  settings.datasets = {a, b};
  settings.val_size = 0;
  settings.shuffle_on_load = true;
  settings.mixing = Mixing::kInterleaveUnder;
  settings.interleave_probabilities = {0.6, 0.4};
  EXPECT_THAT(numbers(reload().train), ElementsAre(20, 3, 4, 6, 8, 9, 5, 1, 2, 0));
}

// The counts and checksums were printed by LLaMA-Factory 0.9.5's greedy_knapsack and ms-swift 4.6's PackingDataset.
TEST(Packing, EqualsThatOfEachDialect) {
  std::vector<int32_t> lengths(2500);
  for (int i = 0; i < 2500; ++i) lengths[i] = 1 + i * i * 7 % 61;
  const auto summary = [](const Examples& packs) {
    int64_t sum = 0;
    for (int64_t i = 0; i < std::ssize(packs.rows); ++i) sum += i * packs.rows[i];
    return std::pair(packs.count(0), sum);
  };
  Examples packs;
  pack_as_llama_factory(std::span(lengths).first(1000), 0, 100, packs);
  EXPECT_EQ(summary(packs), std::pair(313L, 239924501L));
  EXPECT_EQ(summary(pack_as_swift(lengths, 100)), std::pair(799L, 5030586399L));
}

TEST_F(Data, PacksGroupRowsWithoutJoiningThem) {
  settings.packing = settings.packing_written = true;
  settings.cutoff_len = 69;  // Three rows of 23 tokens, if it were not lowered by one.
  const Dataset data = load(numbered_rows(0, 5));
  EXPECT_THAT(numbers(data.train), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(data.train_examples.starts, ElementsAre(0, 2, 4, 5));
  EXPECT_THAT(data.notes, Contains(HasSubstr("never see each other")));
}

class Cache : public Data {
 protected:
  void TearDown() override { unsetenv("SHARDFIT_CACHE_SIZE"); }

  std::vector<Path> entries() const { return {fs::directory_iterator(dir.path() / "cache/tokens"), {}}; }
  ino_t only_inode() const {
    struct stat status {};
    EXPECT_EQ(entries().size(), 1);
    stat(entries().at(0).c_str(), &status);
    return status.st_ino;
  }
};

TEST_F(Cache, AHitGivesTheSameRowsAndRemarks) {
  const Dataset first = load(numbered_rows(0, 3) + "{}");
  const ino_t written = only_inode();
  const Dataset second = load(numbered_rows(0, 3) + "{}");
  EXPECT_EQ(only_inode(), written);
  EXPECT_THAT(numbers(second.train), ElementsAre(0, 1, 2));
  EXPECT_EQ(second.notes, first.notes);
  EXPECT_THAT(second.warnings, ElementsAre(HasSubstr("rows.json:4")));
  settings.overwrite_cache = true;
  reload();
  EXPECT_NE(only_inode(), written);
  EXPECT_THAT(numbers(first.train), ElementsAre(0, 1, 2));
}

TEST_F(Cache, OtherContentOrSettingsMissIt) {
  load(numbered_rows(0, 3));
  const auto changed = fs::last_write_time(dir.path() / "rows.json");
  fs::last_write_time(dir.write("rows.json", numbered_rows(5, 3)), changed);
  EXPECT_THAT(numbers(reload().train), ElementsAre(5, 6, 7));
  settings.max_samples = 1;
  EXPECT_THAT(numbers(reload().train), ElementsAre(5));
  settings.default_system = "Mine";
  EXPECT_THAT(marked(reload().train), HasSubstr("Mine"));
  tokenizer = byte_tokenizer(dir, "<|im_start|><|im_end|>");
  reload();
  EXPECT_EQ(entries().size(), 5);
}

TEST_F(Cache, ADamagedEntryIsMadeAgain) {
  load(numbered_rows(0, 3));
  const Path entry = entries().at(0);
  const std::string whole = read_file(entry);
  for (std::size_t at = 0; at < whole.size(); at += 37) {
    std::string damaged = at % 2 == 0 ? whole : whole.substr(0, at);
    damaged[at - at % 2] ^= 1;
    write_file(entry, damaged);
    ASSERT_THAT(numbers(reload(1).train), ElementsAre(0, 1, 2));
    ASSERT_EQ(read_file(entry), whole);
  }
}

TEST_F(Cache, OfThoseWhoAskAtOnceOneWrites) {
  std::atomic<int> writes = 0;
  const auto write = [&](Spool& file, const Path& /*scratch_folder*/) {
    ++writes;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    write_tables(file, {}, {.notes = {"made"}}, {1, 2});
    return true;
  };
  std::vector<std::jthread> askers(6);
  for (std::jthread& asker : askers) {
    asker = std::jthread([&] { EXPECT_THAT(map_cached_tokens({1, 2}, false, write).notes, ElementsAre("made")); });
  }
  askers.clear();
  EXPECT_EQ(writes, 1);
  EXPECT_EQ(entries().size(), 1);
}

TEST_F(Cache, OldEntriesAndAbandonedDraftsMakeRoom) {
  const Dataset old = load(numbered_rows(0, 100));
  const Path oldest = entries().at(0);
  fs::last_write_time(oldest, fs::last_write_time(oldest) - std::chrono::hours(1));
  setenv("SHARDFIT_CACHE_SIZE", std::to_string(fs::file_size(oldest) * 5 / 2).c_str(), 1);
  dir.write("cache/tokens/" + Digest{}.hex() + ".partial", "left by a killed run");
  load(numbered_rows(1, 100));
  load(numbered_rows(2, 100));
  EXPECT_EQ(entries().size(), 2);
  EXPECT_FALSE(fs::exists(oldest));
  EXPECT_EQ(numbers(old.train).back(), 99);
}

TEST_F(Cache, AFullDiskIsClearedForTheNewEntry) {
  load(numbered_rows(0, 2));
  const Path old = entries().at(0);
  const Path abandoned = dir.write("cache/tokens/" + Digest{}.hex() + ".partial", "left by a killed run");
  const auto write = [&](Spool& file, const Path& /*scratch_folder*/) {
    EXPECT_FALSE(fs::exists(abandoned));
    if (fs::exists(old)) File(open("/dev/full", O_WRONLY | O_CLOEXEC), "/dev/full").write_at({0}, "x", {1});
    write_tables(file, {}, {}, {1, 2});
    return true;
  };
  EXPECT_THAT(map_cached_tokens({1, 2}, false, write).warnings, IsEmpty());
  EXPECT_THAT(entries(), ElementsAre(old.parent_path() / (Digest{1, 2}.hex() + ".tokens")));
}

TEST_F(Cache, OneThatCannotBeWrittenOnlyDrawsAWarning) {
  dir.write("cache", "a file, not a folder");
  const Dataset data = load(numbered_rows(0, 2));
  EXPECT_THAT(numbers(data.train), ElementsAre(0, 1));
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("Set SHARDFIT_CACHE")));
}

}  // namespace
}  // namespace shardfit::data_test
