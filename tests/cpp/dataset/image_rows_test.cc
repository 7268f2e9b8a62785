// Images in the token file, and their pixels in whatever order they are asked for.
#include <random>

#include "base/error.h"
#include "data_fixture.h"
#include "dataset/image_loader.h"

namespace shardfit::data_test {
namespace {

// A token is 28 pixels on a side. An image is <|im_start|>, a run of <|endoftext|>, and <|im_end|>.
class ImageRows : public Data {
 protected:
  static constexpr int kRows = 12;

  void SetUp() override {
    Data::SetUp();
    model.images = ImageFormat{.patch = 14, .merge = 2, .token_id = kEndOfText, .start_id = kImStart, .end_id = kImEnd};
    settings.template_name = "alpaca";
    settings.default_system = "";
  }

  static int width_of(int image) { return 56 + 28 * (image % 3); }
  static std::string pixels_of(int image) { return std::string(3 * 56 * width_of(image), static_cast<char>(image)); }
  void paint(int image, const std::string& pixels) {
    dir.write(std::to_string(image) + ".ppm", "P6 " + std::to_string(width_of(image)) + " 56 255\n" + pixels);
  }

  // Row n has n % 3 images, from the n-th on. All rows have the same text.
  Dataset load_rows() {
    std::string rows;
    for (int row = 0; row <= kRows; ++row) paint(row, pixels_of(row));
    for (int row = 0; row < kRows; ++row) {
      Json images = Json::array();
      for (int at = 0; at < row % 3; ++at) images.push_back(std::to_string(row + at) + ".ppm");
      rows += Json{{"query", "q"}, {"response", "a"}, {"images", images}}.dump() + "\n";
    }
    return load_path(rows);
  }

  static std::string taken(ImageLoader& loader, const TokenRows& rows, int64_t row) {
    std::vector<std::uint8_t> rgb(rows.sizes()[row].patches * 3 * 14 * 14);
    loader.take(rows, row, rgb);
    return {rgb.begin(), rgb.end()};
  }
};

TEST_F(ImageRows, ARowKnowsItsPatches) {
  const Dataset data = load_rows();
  EXPECT_EQ(data.train.sizes()[0].patches, 0);
  EXPECT_EQ(data.train.sizes()[2].patches, 4 * 8 + 4 * 4);
  EXPECT_EQ(data.train.sizes()[2].largest_image, 4 * 8);
  const int32_t first = std::ssize(std::string("### Instruction:\n")) + 1;
  EXPECT_THAT(data.train.images(2), ElementsAre(PlacedImage{first, {4, 8}}, PlacedImage{first + 8 + 2, {4, 4}}));
}

TEST_F(ImageRows, AColumnOfThemIsRefusedForAModelThatReadsNone) {
  model.images.reset();
  EXPECT_THAT(
      refusal(numbered_rows(0, 1), R"("columns": {"prompt": "instruction", "response": "output", "images": "i"})"),
      HasSubstr("the model reads none"));
}

TEST_F(ImageRows, TheSameTextWithAnotherImageIsNoCopy) {
  settings.val_size = 3;
  EXPECT_GE(load_rows().train.count(), 6);
}

TEST_F(ImageRows, PixelsComeInAnyOrderHoweverLittleRoomThereIs) {
  Dataset data = load_rows();
  data.decoders = 2;
  data.decoded_ahead = {3 * 56 * 112};
  ImageLoader loader(data, settings);
  std::mt19937 random(1);
  for (int turn = 0; turn < 300; ++turn) {
    const auto row = static_cast<int>(random() % kRows);
    if (turn % 50 == 49) loader.forget();
    if (random() % 2 == 0) {
      loader.expect(data.train, row);
      continue;
    }
    std::string expected;
    for (int at = 0; at < row % 3; ++at) expected += pixels_of(row + at);
    ASSERT_TRUE(taken(loader, data.train, row) == expected) << turn;
  }
}

TEST_F(ImageRows, AFileThatChangesDuringTheRunIsNamed) {
  const Dataset data = load_rows();
  ImageLoader loader(data, settings);
  paint(1, pixels_of(4));
  EXPECT_THAT([&] { taken(loader, data.train, 1); },
              testing::ThrowsMessage<RunError>(AllOf(HasSubstr("rows.jsonl:2"), HasSubstr("1.ppm\" has changed"))));
}

}  // namespace
}  // namespace shardfit::data_test
