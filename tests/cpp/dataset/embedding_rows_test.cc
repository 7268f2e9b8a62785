// Rows for embedding training, and texts to embed.
#include "data_fixture.h"

namespace shardfit::data_test {
namespace {

class EmbeddingData : public Data {
 protected:
  EmbeddingData() {
    use_swift();
    settings.task = Task::kEmbedding;
    settings.use_chat_template = false;
  }

  // Each example as the first letters of its texts.
  std::vector<std::string> examples(const Dataset& data) const {
    std::vector<std::string> all(data.train_examples.count(0));
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      for (const int64_t row : data.train_examples.rows_of(i)) all[i] += static_cast<char>(data.train.ids(row)[0]);
    }
    return all;
  }
};

TEST_F(EmbeddingData, BothFormsGiveExamplesOfDistinctTexts) {
  const Dataset data = load_path(R"({"query": "a", "response": "b", "rejected_response": ["c", "d"]}
      {"messages": [{"role": "user", "content": "c"}], "positive_messages": [[{"role": "user", "content": "e"}]],
       "negative_messages": [[{"role": "user", "content": "b"}]]} {"query": "a", "response": "f"})");
  EXPECT_THAT(examples(data), ElementsAre("abcd", "ceb", "af"));
  EXPECT_EQ(data.train.count(), 6);
  for (const RowSize size : data.train.sizes()) EXPECT_EQ(size.targets, 1);
  EXPECT_THAT(data.train_examples.scores, IsEmpty());
  EXPECT_THAT(data.warnings, IsEmpty());
}

TEST_F(EmbeddingData, FaultsAreReportedByLine) {
  const Dataset data = load_path(R"({"query": "a", "rejected_response": ["c"]}
      {"query": " ", "response": "b"}
      {"query": "a", "response": "b", "rejected_response": ["b", "c"]}
      {"query": "d", "response": "e", "rejected_response": [""]})");
  EXPECT_THAT(examples(data), ElementsAre("abc", "de"));
  EXPECT_THAT(data.warnings, ElementsAre(AllOf(HasSubstr("no positive"), HasSubstr("jsonl:1)")),
                                         AllOf(HasSubstr("anchor is an empty text"), HasSubstr("jsonl:2)")),
                                         AllOf(HasSubstr("equal to its positive"), HasSubstr("jsonl:3)")),
                                         AllOf(HasSubstr("negative is an empty text"), HasSubstr("jsonl:4)"))));
}

TEST_F(EmbeddingData, HardNegativesAreCutOrRepeatedToTheirNumber) {
  embedding.hard_negatives = 3;
  const Dataset data = load_path(R"({"query": "a", "response": "b", "rejected_response": ["c", "d", "e", "f"]}
      {"query": "a", "response": "b", "rejected_response": ["c", "d"]}
      {"query": "a", "response": "b"})");
  EXPECT_THAT(examples(data), ElementsAre("abcde", testing::AnyOf("abcdc", "abcdd")));
  EXPECT_THAT(data.warnings, ElementsAre(AllOf(HasSubstr("no negative"), HasSubstr("jsonl:3"))));
}

TEST_F(EmbeddingData, PairsCarryTheirLabels) {
  embedding.loss = EmbeddingLoss::kCosineSimilarity;
  const Dataset data = load_path("query,response,label\na,b,0.25\nc,c,1\nd,e,high");
  EXPECT_THAT(examples(data), ElementsAre("ab", "cc"));
  EXPECT_THAT(data.train_examples.scores, ElementsAre(0.25, 1));
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("is not a number")));
}

TEST_F(EmbeddingData, EveryTextToEmbedKeepsItsPlace) {
  settings.cutoff_len = 3;
  const auto read = [&](const std::string& text) {
    return load_texts(dir.write("texts", text), settings, tokenizer, model, 2);
  };
  const Dataset lines = read("a\nlonger\na\n\n");
  EXPECT_THAT(texts(lines.train), ElementsAre("a", "lon", "a"));
  EXPECT_THAT(lines.warnings, ElementsAre(AllOf(HasSubstr("1 row cut"), HasSubstr("texts:2"))));
  EXPECT_THAT(test::refusal([&] { read("a\n \nb"); }), HasSubstr("texts:2: this line is blank"));
  EXPECT_THAT(test::refusal([&] { read("\na"); }), HasSubstr("texts:1: this line is blank"));
  EXPECT_THAT(texts(read(R"({"text": "a"} {"query": "b"} {"messages": [{"role": "user", "content": "c"}]})").train),
              ElementsAre("a", "b", "c"));
  EXPECT_THAT(test::refusal([&] { read("{\"text\": \"a\"}\n{\"id\": 2}"); }), HasSubstr("texts:2"));
}

TEST_F(EmbeddingData, ALabelOutsideTheRangeOfItsLossIsReportedByLine) {
  const auto load_for = [&](EmbeddingLoss loss) {
    embedding.loss = loss;
    return load_path("query,response,label\na,b,1\na,b,0\na,b,0.5\na,b,-1\na,b,5\na,b,-1.5", "pairs.csv");
  };
  const Dataset cosine = load_for(EmbeddingLoss::kCosineSimilarity);
  EXPECT_THAT(cosine.train_examples.scores, ElementsAre(1, 0, 0.5, -1));
  EXPECT_THAT(cosine.warnings, ElementsAre(AllOf(HasSubstr("not from -1 to 1"), HasSubstr("csv:6, "))));
  const Dataset contrastive = load_for(EmbeddingLoss::kContrastive);
  EXPECT_THAT(contrastive.train_examples.scores, ElementsAre(1, 0, 0.5));
  EXPECT_THAT(contrastive.warnings, ElementsAre(AllOf(HasSubstr("not from 0 to 1"), HasSubstr("csv:5, "))));
  const Dataset online = load_for(EmbeddingLoss::kOnlineContrastive);
  EXPECT_THAT(online.train_examples.scores, ElementsAre(1, 0));
  EXPECT_THAT(online.warnings, ElementsAre(AllOf(HasSubstr("not 0 or 1"), HasSubstr("csv:4, "))));
}

TEST_F(EmbeddingData, APairThatIsUnlikeIsNoPositive) {
  const Dataset data = load_path("query,response,label\na,b,1\nc,d,0");
  EXPECT_THAT(examples(data), ElementsAre("ab"));
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr(R"(its "label" is 0)")));
}

TEST_F(EmbeddingData, AnAnswerBesideAPositiveStaysOutOfTheAnchor) {
  for (const std::string name : {"answer", "text", "content", "response"}) {
    const Dataset data = load_path(Json{{"query", "q"}, {"positive", "p"}, {name, "LEAK"}}.dump());
    EXPECT_THAT(texts(data.train), ElementsAre("q", "p"));
    EXPECT_THAT(data.warnings, ElementsAre(HasSubstr('"' + name + "\" is not read")));
  }
  EXPECT_THAT(texts(load_path(R"({"text": "q", "positive": "p"})").train), ElementsAre("q", "p"));
  EXPECT_THAT(load_path(R"({"query": "q", "positive": "p", "answer": "p"})").warnings, IsEmpty());
}

TEST_F(EmbeddingData, NumberedNegativesAreReadInTheirOrder) {
  const Dataset data =
      load_path("anchor,positive,negative_10,Negative_2,negative_1,negative_ids\na,b,e,d,c,7\na,b,,,c,7");
  EXPECT_THAT(examples(data), ElementsAre("abcde", "abc"));
  EXPECT_THAT(data.warnings, IsEmpty());
}

TEST_F(EmbeddingData, ListsThatAreNotUsedWholeAreReported) {
  const Dataset cells = load_path("query,positive,negatives\na,b,['n one' 'n two']\na,b,[1] A note", "rows.csv");
  EXPECT_THAT(texts(cells.train), ElementsAre("a", "b", "[1] A note"));
  EXPECT_THAT(cells.warnings,
              ElementsAre(AllOf(HasSubstr(R"(because "negatives" looks like a list)"), HasSubstr("csv:2)"))));
  for (const char* row : {R"({"query": "a", "response": ["p1", "p2"]})", "query;response\na;['p1', 'p2']"}) {
    const Dataset data = load_path(row);
    EXPECT_THAT(texts(data.train), ElementsAre("a", "p1"));
    EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("first of several positives")));
  }
}

TEST_F(EmbeddingData, TheModelsOwnTemplateIsRun) {
  settings.use_chat_template = true;
  settings.template_name = "";
  tokenizer =
      byte_tokenizer(dir, "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '?' if add_generation_prompt }}");
  EXPECT_THAT(texts(load_path(R"({"query": "a", "response": "b"})").train), ElementsAre("[a]?", "[b]?"));
}

class TextsToEmbed : public EmbeddingData {
 protected:
  Dataset read(const std::string& name, const std::string& text) const {
    return load_texts(dir.write(name, text), settings, tokenizer, model, 2);
  }
};

TEST_F(TextsToEmbed, LinesAreNeverTakenForAHeader) {
  for (const char* name : {"texts.txt", "texts"}) {
    EXPECT_THAT(texts(read(name, "Text\nalpha\nbeta").train), ElementsAre("Text", "alpha", "beta"));
    EXPECT_THAT(texts(read(name, "Question, please\nYes, go on").train), ElementsAre("Question, please", "Yes, go on"));
  }
  EXPECT_THAT(texts(read("texts.txt", "# a\n{\"text\": 1}").train), ElementsAre("# a", "{\"text\": 1}"));
}

TEST_F(TextsToEmbed, NoRecordOfATableIsSkippedSilently) {
  EXPECT_THAT(texts(read("t.csv", "text\na\ntext\n```\nb\n").train), ElementsAre("a", "text", "```", "b"));
  EXPECT_THAT(texts(read("t.csv", "```\ntext\na\n```\n").train), ElementsAre("a"));
  EXPECT_THAT(test::refusal([&] { read("t.csv", "text\na\n\nb"); }), HasSubstr("t.csv:3: this line is blank"));
  EXPECT_THAT(texts(read("t.csv", "id,text\n1,a\n\n2,b\n\n").train), ElementsAre("a", "b"));
  for (const char* table : {"text\na\n\"\"\nb", "id,text\n1,a\n,\n3,b"}) {
    EXPECT_THAT(test::refusal([&] { read("t.csv", table); }), AllOf(HasSubstr("t.csv:3"), HasSubstr("text is empty")));
  }
}

TEST_F(TextsToEmbed, ACutTextKeepsTheTokenThatIsPooled) {
  settings.use_chat_template = true;
  const Dataset fitting = read("t.txt", "abc");
  settings.cutoff_len = fitting.train.sizes()[0].tokens;
  EXPECT_THAT(texts(read("t.txt", "abcdefghij").train),
              ElementsAre("<|im_start|>user\nabc<|im_end|>\n<|im_start|>assistant\n"));
  settings.overlong = Overlong::kKeepStart;
  EXPECT_THAT(texts(load_path(R"({"query": "abcdefghijklmnopqrstuvwxyz", "response": "b"})").train)[0],
              EndsWith("nop"));
  settings.cutoff_len -= 3;
  EXPECT_THAT(test::refusal([&] { read("t.txt", "abc"); }), HasSubstr("the template alone fills `max_length`"));
}

}  // namespace
}  // namespace shardfit::data_test
