// Held-out rows are not trained on, and a job does not lose most of its rows unnoticed.
#include <rapidcheck.h>

#include <set>

#include "data_fixture.h"

namespace shardfit::data_test {
namespace {

std::string repeated(const std::string& text, int times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

class HeldOut : public Data {
 protected:
  std::set<int> distinct(const TokenRows& rows) const {
    const std::vector<int> all = numbers(rows);
    return {all.begin(), all.end()};
  }
};

TEST_F(HeldOut, NoRowIsOnBothSidesHoweverItIsRepeated) {
  EXPECT_TRUE(rc::check([&] {
    const auto below = [](int limit) { return *rc::gen::resize(100, rc::gen::inRange(0, limit)); };
    settings.rules = *rc::gen::element(DataRules::kLlamaFactory, DataRules::kSwift);
    settings.mixing = *rc::gen::element(Mixing::kConcatenate, Mixing::kInterleaveUnder, Mixing::kInterleaveOver);
    settings.shuffle_on_load = settings.rules == DataRules::kSwift && below(2) == 0;
    settings.split_seed = below(1000);
    settings.val_size = 0.1 * (1 + below(4));
    settings.datasets.clear();
    for (int sets = 1 + below(3); sets > 0; --sets) {  // They overlap, and each has every row up to three times.
      const Path file =
          dir.write("set" + std::to_string(sets), repeated(numbered_rows(below(8), 6 + below(6)), 1 + below(3)));
      settings.datasets.push_back(file.string() + *rc::gen::element<std::string>("", "#50"));
    }
    const Dataset data = reload(1);
    const std::set<int> trained = distinct(data.train);
    RC_ASSERT(data.evaluation.count() > 0);
    for (const int row : numbers(data.evaluation)) RC_ASSERT(!trained.contains(row));
    RC_ASSERT(count_rows(settings).train == data.train.count());
  }));
}

TEST_F(HeldOut, TheShareIsOfTheDistinctRowsAndTheOthersKeepTheirRepeats) {
  settings.val_size = 0.2;
  const Dataset data = load_path(repeated(numbered_rows(0, 10), 5));
  EXPECT_EQ(distinct(data.evaluation).size(), 2);
  EXPECT_EQ(data.evaluation.count(), 2);
  EXPECT_EQ(data.train.count(), 40);
  EXPECT_EQ(data.tally.copies_of_held_out, 8);
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("8 rows of the training data left out")));
  settings.val_size = 2;
  EXPECT_THAT(test::refusal([&] { load_path(repeated(numbered_rows(0, 2), 9)); }),
              HasSubstr("copies of a row count as one"));
}

TEST_F(HeldOut, ATrialOnOneRepeatedRowRunsAndClaimsNoHeldOutRow) {
  settings.val_size = 0.2;
  const Dataset data = load_path(repeated(numbered_rows(0, 1), 10));
  EXPECT_EQ(data.train.count(), 8);
  EXPECT_EQ(data.tally.not_held_out, 2);
  EXPECT_THAT(data.notes, Contains(HasSubstr("2 to evaluate on")));
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("is the training data")));
}

TEST_F(HeldOut, TrainingRowsThatTheEvaluationDataHasAreLeftOut) {
  const std::string as_messages =
      R"({"id": 7, "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "1"}]})";
  settings.evaluation_datasets = {dir.write("held", as_messages + numbered_rows(9, 1))};
  const Dataset data = load_path(numbered_rows(0, 4));
  EXPECT_THAT(numbers(data.train), ElementsAre(0, 2, 3));
  EXPECT_THAT(numbers(data.evaluation), ElementsAre(1, 9));
  EXPECT_EQ(data.tally.copies_of_held_out, 1);
  EXPECT_THAT(data.warnings, ElementsAre(HasSubstr("1 row of the training data left out")));

  settings.evaluation_datasets = settings.datasets;
  const Dataset same = reload();
  EXPECT_EQ(same.train.count(), 4);
  EXPECT_THAT(same.warnings, ElementsAre(HasSubstr("is the training data")));
  EXPECT_THAT(same.notes, Contains(HasSubstr("4 to evaluate on")));

  settings.evaluation_datasets = {dir.write("all", numbered_rows(0, 6))};
  EXPECT_THAT(test::refusal([&] { reload(); }),
              AllOf(HasSubstr("every training row, and 2 other rows"), HasSubstr("`val_size`")));
}

class Losses : public Data {
 protected:
  void SetUp() override {
    Data::SetUp();
    use_swift();
    settings.cutoff_len = 40;
    settings.max_dropped_rows.reset();
  }
  static std::string rows(int good, int unreadable, int too_long) {
    return numbered_rows(0, good) + repeated("{\"instruction\": \"q\", \"reply\": \"a\"}\n", unreadable) +
           repeated(Json{{"instruction", "q"}, {"output", std::string(50, 'a')}}.dump() + "\n", too_long);
  }
  std::string refusal_of_job() const {
    return test::refusal([&] { reload(); });
  }
};

TEST_F(Losses, ATenthMayBeUnreadableAndHalfLostInAll) {
  const RowTally tally = load_path(rows(10, 2, 8)).tally;
  EXPECT_EQ(std::tuple(tally.read, tally.unreadable, tally.unusable), std::tuple(20, 2, 8));
  dir.write("rows.jsonl", rows(17, 3, 0));
  EXPECT_THAT(refusal_of_job(), AllOf(HasSubstr("3 of the 20 rows cannot be read"), HasSubstr("jsonl:18, "),
                                      HasSubstr("`max_dropped_rows` to 0.15 ")));
  EXPECT_THAT(test::refusal([&] { count_rows(settings); }), HasSubstr("3 of the 20"));
  dir.write("rows.jsonl", rows(9, 0, 11));
  EXPECT_THAT(refusal_of_job(), AllOf(HasSubstr("11 of the 20 rows would be left out"), HasSubstr("`max_length` 40")));
}

TEST_F(Losses, TheShareThatTheMessageGivesIsEnoughAndTheCacheDoesNotRememberIt) {
  settings.datasets = {dir.write("rows.jsonl", rows(1, 1, 1))};
  EXPECT_THAT(refusal_of_job(), HasSubstr("`max_dropped_rows` to 0.67 "));
  settings.max_dropped_rows = 0.67;
  EXPECT_EQ(reload().tally.left_out(), 2);
  settings.max_dropped_rows = 0.66;
  EXPECT_THAT(refusal_of_job(), HasSubstr("over 66%"));
}

TEST_F(Losses, ASampleIsJudgedByItsOwnRows) {
  settings.shuffle_on_load = true;
  settings.datasets = {dir.write("rows.jsonl", rows(20, 0, 80)).string() + "#30"};
  EXPECT_THAT(refusal_of_job(), HasSubstr("of the 30 sampled rows"));
}

TEST_F(Losses, TextThatFillsNoBlockCounts) {
  settings = {
      .task = Task::kPretrain, .dir = dir.path(), .template_name = "chatml", .cutoff_len = 2500, .packing = true};
  settings.datasets = {dir.write("lines.txt", repeated("a\n", 3000) + std::string(2500, 'b'))};
  EXPECT_THAT(refusal_of_job(), HasSubstr("tokens fill no block"));
}

}  // namespace
}  // namespace shardfit::data_test
