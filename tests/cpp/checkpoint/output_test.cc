#include <cmath>
#include <cstring>
#include <numeric>

#include "checkpoint/vector_writer.h"
#include "support/files.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

uint16_t narrow(float value, DType dtype) {
  uint16_t bits = 0;
  std::memcpy(&bits, narrowed({&value, 1}, dtype).data(), sizeof bits);
  return bits;
}

TEST(Elements, EverySixteenBitNumberIsReadExactlyAndIsNearestToItsNeighbourhood) {
  const test::TempDir dir;
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  const Path file = dir.write("all", {reinterpret_cast<const char*>(patterns.data()), patterns.size() * 2});

  for (const auto& [dtype, fraction] : {std::pair{DType::kFloat16, 10}, {DType::kBFloat16, 7}}) {
    std::vector<float> values(patterns.size());
    read_elements({file, {}, dtype, std::ssize(values)}, 0, values);
    const int bias = (1 << (14 - fraction)) - 1;
    const int infinity = (2 * bias + 1) << fraction;
    for (int bits = 0; bits < infinity; ++bits) {
      const int exponent = bits >> fraction;
      const int digits = bits % (1 << fraction) + (exponent > 0 ? 1 << fraction : 0);
      const int power = std::max(exponent, 1) - bias - fraction;
      ASSERT_EQ(values[bits], std::ldexp(digits, power));
      ASSERT_EQ(narrow(values[bits + 0x8000], dtype), bits + 0x8000);
      const auto halfway = static_cast<float>(std::ldexp(digits + 0.5, power));
      ASSERT_EQ(narrow(halfway, dtype), bits + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(halfway, 0.0F), dtype), bits);
      ASSERT_EQ(narrow(std::nextafter(halfway, INFINITY), dtype), bits + 1);
    }
    EXPECT_EQ(values[infinity], INFINITY);
    EXPECT_TRUE(std::isnan(values[narrow(NAN, dtype)]));
  }
}

TEST(VectorWriter, LeavesTheOldFileAloneUntilItCommits) {
  const test::TempDir dir;
  const Path file = dir.write("vectors.jsonl", "old");
  const std::vector<float> values = {0.1F, -2, NAN};
  {
    VectorWriter abandoned(file, 2, 2);
    abandoned.write(0, values.data());
    EXPECT_THROW(abandoned.write(1, values.data() + 1), RunError);
  }
  EXPECT_EQ(read_file(file), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir.path()), {}), 1);

  VectorWriter writer(file, 1, 2);
  writer.write(0, values.data());
  writer.commit();
  EXPECT_EQ(read_file(file), "[0.1, -2]\n");
}

}  // namespace
}  // namespace shardfit
