// All of the fused kernels' way to a card that needs none: NVRTC compiles them, and the start-up check finds any that
// is wrong. tests/cpp/ops runs their arithmetic.
#include <fused_text.h>
#include <gmock/gmock.h>

#include <regex>
#include <set>

#include "arch/tiny_config.h"
#include "cuda/compiler.h"
#include "cuda/start_check.h"
#include "doctor/op_checks.h"
#include "ops/fused.h"
#include "support/emulated_gpu.h"

namespace shardfit {
namespace {

using ops::fused::Launch;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view kMachineCode = "\177ELF";

std::set<std::string> all_kernels() {
  std::string text;
  for (const char* header : kFusedHeaderTexts) text += header;
  const std::regex name("kName = \"(\\w+)\"");
  return {std::sregex_token_iterator(text.begin(), text.end(), name, 1), std::sregex_token_iterator()};
}

class Kernels : public testing::Test, public ops::fused::EmulatedGpu {
 protected:
  void SetUp() override {
    if (!built_with_fused_kernels()) GTEST_SKIP() << "built with SHARDFIT_FUSED_KERNELS=OFF";
  }
  void TearDown() override { ops::fused::install(nullptr); }

  void launch(const Launch& launch) override {
    if (should_run(launch)) EmulatedGpu::launch(launch);
  }

  static OpUse job_in(DType compute) {
    static const ModelSpec spec = test::tiny_spec(R"("head_dim": 16)");
    static const Tuning tuning;
    return {spec, tuning, compute, DType::kFloat32};
  }

  // Returns what it told the user.
  std::string start(DType compute) {
    ops::fused::install(this);
    testing::internal::CaptureStderr();
    EXPECT_NO_THROW(check_ops_at_start(c10::kCPU, job_in(compute), 0));
    return testing::internal::GetCapturedStderr();
  }

  std::function<bool(const Launch&)> should_run;
};

TEST_F(Kernels, TheChecksOfTheOpsLaunchThemAllAndEachCompilesInEveryType) {
  std::map<std::pair<std::string, DType>, Launch> launches;
  should_run = [&](const Launch& launch) { return launches[{launch.kernel, launch.type}] = launch, true; };
  ops::fused::install(this);
  for (const DType compute : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const OpCheck& check : check_ops(c10::kCPU, compute, 0, Thoroughness::kShort)) EXPECT_EQ(check.failure, "");
  }

  std::set<std::string> compiled;
  for (const auto& [key, launch] : launches) {
    const int card = launch.type == DType::kFloat16 ? 75 : launch.type == DType::kBFloat16 ? 90 : 80;
    EXPECT_THAT(compile_kernel(launch, card), StartsWith(kMachineCode));
    compiled.insert(launch.kernel);
  }
  EXPECT_EQ(compiled, all_kernels());
}

TEST_F(Kernels, ACardThatNvrtcDoesNotKnowGetsPtxOrAnError) {
  const Launch launch{.kernel = "SoftCap", .type = DType::kFloat16, .arguments_size = sizeof(ops::fused::SoftCap)};
  EXPECT_THAT(compile_kernel(launch, 990), HasSubstr(std::string(".entry ") + kKernelEntry));
  EXPECT_THROW(compile_kernel(launch, 20), RunError);
}

TEST_F(Kernels, ArgumentsOfAnotherSizeAreRefused) {
  const Launch launch{.kernel = "SoftCap", .type = DType::kFloat16, .arguments_size = 1};
  EXPECT_THAT([&] { compile_kernel(launch, 80); },
              testing::ThrowsMessage<RunError>(HasSubstr("lay the arguments out")));
}

TEST_F(Kernels, AJobStartsInSilenceAndCompilesNoKernelThatItDoesNotUse) {
  std::set<std::string> launched;
  should_run = [&](const Launch& launch) { return launched.insert(launch.kernel), true; };
  EXPECT_EQ(start(DType::kBFloat16), "");
  EXPECT_THAT(launched, testing::IsSupersetOf({"NormRows", "Activate", "FoldLogSums", "AdamW"}));
  for (const char* unused : {"SoftCap", "Drop", "AddStochastically"}) EXPECT_EQ(launched.count(unused), 0) << unused;
}

TEST_F(Kernels, IfAllDoNothingAllAreSwitchedOff) {
  int launches = 0;
  should_run = [&](const Launch& /*launch*/) { return ++launches, false; };
  EXPECT_THAT(start(DType::kBFloat16), HasSubstr("are switched off"));
  launches = 0;
  check_ops_at_start(c10::kCPU, job_in(DType::kBFloat16), 0);
  EXPECT_EQ(launches, 0);
}

TEST_F(Kernels, OneThatDoesNothingTakesOnlyItsOwnOpWithIt) {
  should_run = [](const Launch& launch) { return launch.kernel != std::string_view("NormRowsBackward"); };
  EXPECT_THAT(start(DType::kBFloat16), HasSubstr("the fused kernels of norm_backward are switched off"));
  EXPECT_TRUE(ops::fused::switch_off("norm"));
}

TEST_F(Kernels, IfNoneCanBeLaunchedTheJobGoesOnWithOneWarningThatSaysWhy) {
  should_run = [](const Launch& /*launch*/) -> bool { throw RunError("libnvrtc is missing"); };
  const std::string warning = start(DType::kBFloat16);
  EXPECT_THAT(warning, HasSubstr("libnvrtc is missing"));
  EXPECT_EQ(std::ranges::count(warning, '\n'), 1);
}

}  // namespace
}  // namespace shardfit
