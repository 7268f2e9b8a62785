#include <cstdlib>

#include "hardware/gpu_probe.h"
#include "hardware/machine.h"
#include "plan/fixtures.h"

namespace shardfit {
namespace {

using test::refusal;
using test::TempDir;
using testing::HasSubstr;

ResourceSettings gpus(const std::string& text, int nodes = 1) {
  ResourceSettings resources;
  resources.gpus = text;
  resources.nodes = nodes;
  return resources;
}

TEST(Machine, MemoryIsWithinTheTightestAncestorCgroupAndCacheIsFree) {
  const TempDir root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemFree:  10 kB\nMemAvailable:   8000 kB\n");
  EXPECT_EQ(available_memory(root.path()).count, 8000 * 1024);

  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.current", "4000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 900\nfile 3100\nshmem 100\nactive_file 1000\ninactive_file 2000\n");
  EXPECT_EQ(available_memory(root.path()).count, 4000);

  EXPECT_EQ(core_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(core_quota(root.path()), 2.5);
}

TEST(Machine, ReadsVersionOneCgroupsInsideAContainer) {
  const TempDir root;
  root.write("proc/meminfo", "MemAvailable: 8000 kB\n");
  root.write("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  root.write("proc/self/mountinfo",
             "40 36 0:36 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
             "41 36 0:37 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(available_memory(root.path()).count, 4500);
  EXPECT_EQ(core_quota(root.path()), 3);
}

// Two cards, which NVML knows by their bus ids. It has no figure for the second.
constexpr const char* kMockDriver = R"(
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return setenv("MOCK_DRIVER_STARTED", "1", 1); }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "NVIDIA H%d00 NVL", device + 1); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = which == 75 ? 9 : device; return 0; }
int cuDeviceTotalMem_v2(size_t* total, int device) { *total = (size_t)(80 + device) << 30; return 0; }
int cuDeviceGetPCIBusId(char* id, int size, int device) { snprintf(id, size, "%d", 7 - device); return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** card) { *card = (void*)atol(id); return 0; }
int nvmlDeviceGetMemoryInfo(void* card, unsigned long long* memory) { memory[1] = 5ULL << 30; return card != (void*)7; }
)";

TEST(GpuProbe, ReadsFreeMemoryInAChildProcess) {
  const TempDir dir;
  const std::string library = dir.path() / "driver.so";
  EXPECT_THAT(probe_gpus(library, library).problem, HasSubstr("no NVIDIA driver"));

  const std::string command = "cc -shared -fPIC -o " + library + " " + dir.write("driver.c", kMockDriver).string();
  // NOLINTNEXTLINE(bugprone-command-processor): the test made both paths.
  if (std::system(command.c_str()) != 0) GTEST_SKIP() << "no C compiler for the mock driver";
  const std::vector<Gpu> found = probe_gpus(library, library).gpus;
  ASSERT_EQ(found.size(), 2);
  EXPECT_EQ(found[0].name, "NVIDIA H100 NVL");
  EXPECT_EQ(found[0].free, gib(5));
  EXPECT_EQ(found[1].compute_capability, 91);
  EXPECT_EQ(found[1].free, gib(81));
  EXPECT_EQ(std::getenv("MOCK_DRIVER_STARTED"), nullptr);
}

TEST(Cards, AreRecognisedByTheirDriversNames) {
  EXPECT_EQ(nearest_card("NVIDIA A100-SXM4-80GB", gib(79)).name, "A100-80GB");
  EXPECT_EQ(nearest_card("NVIDIA A10", gib(22)).name, "A10");
  EXPECT_EQ(nearest_card("NVIDIA GeForce RTX 4090", gib(24)).name, "RTX4090");
  EXPECT_EQ(nearest_card("NVIDIA GeForce RTX 4060 Ti", gib(15)).name, "RTX4060Ti-16GB");
  EXPECT_EQ(nearest_card("NVIDIA H200 NVL", gib(139)).name, "H200");
  for (const char* name : {"T4", "V100", "A10", "A100", "L4", "L40S", "3090", "4090", "5090", "H20", "H100", "B200"}) {
    EXPECT_NE(find_card(name), nullptr) << name;
  }
}

TEST(Cards, GoByTheNamesThatPeopleType) {
  for (const auto& [typed, name] : {std::pair{"a100_80g", "A100-80GB"},
                                    {"NVIDIA A100 80GB PCIe", "A100-PCIe-80GB"},
                                    {"NVIDIA H100 80GB HBM3", "H100-80GB"},
                                    {"A800-SXM4-80GB", "A800"},
                                    {"h800", "H800"},
                                    {"A6000", "RTX-A6000"},
                                    {"NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"},
                                    {"rtx6000ada", "RTX-6000-Ada"},
                                    {"RTX 6000 Pro", "RTX-PRO-6000"},
                                    {"NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX-PRO-6000"},
                                    {"L40", "L40"},
                                    {"3060", "RTX3060"},
                                    {"4060ti", "RTX4060Ti-8GB"},
                                    {"GeForce RTX 4060 Ti 16GB", "RTX4060Ti-16GB"}}) {
    ASSERT_NE(find_card(typed), nullptr) << typed;
    EXPECT_EQ(find_card(typed)->name, name);
  }
  // Another card's memory would make a plan that is wrong.
  for (const char* other : {"RTX 6000", "RTX 4090 Laptop GPU", "RTX4090-48GB", "24GB", ""}) {
    EXPECT_EQ(find_card(other), nullptr) << other;
  }
}

TEST(Cards, EachIsFoundByItsOwnNameAndOffersALittleLessThanItsNominalSize) {
  for (const Card& card : known_cards()) {
    EXPECT_EQ(find_card(card.name), &card) << card.name;
    EXPECT_LT(card.memory, gib(card.nominal_gb)) << card.name;
    EXPECT_GT(card.memory, gib(card.nominal_gb) * 9 / 10) << card.name;
  }
}

TEST(DescribedHardware, HasTheMemoryThatCudaOffersAndNoOtherLimit) {
  const Hardware hardware = describe_hardware(gpus("2xh200, H100-80GB,RTX4090,2x24GB", 3));
  ASSERT_EQ(hardware.ranks.size(), 18);
  EXPECT_EQ(format_bytes(hardware.ranks[1].budget), "139.70 GiB");
  EXPECT_EQ(format_bytes(hardware.ranks[2].budget), "79.18 GiB");
  EXPECT_EQ(hardware.ranks[17].budget.count, 24'000'000'000);
  EXPECT_EQ(hardware.ranks[17].node, 2);
  EXPECT_EQ(hardware.nodes[2], NodeHardware{});

  ResourceSettings capped = gpus("80GiB,16GiB");
  capped.device_memory = {gib(20)};
  EXPECT_EQ(describe_hardware(capped).ranks[0].budget, gib(20));
  EXPECT_EQ(describe_hardware(capped).ranks[1].budget, gib(16));
  capped.device_memory.resize(3);
  EXPECT_THAT(refusal([&] { describe_hardware(capped); }), HasSubstr("lists 3 sizes"));
}

TEST(DescribedHardware, IsCountedAsPeopleWriteIt) {
  for (const auto& [typed, count, name] : {std::tuple{"4090x2", 2, "RTX4090"},
                                           {"RTX 4090 x 4", 4, "RTX4090"},
                                           {"A100-80*8", 8, "A100-80GB"},
                                           {"8×A10G", 8, "A10G"},
                                           {"2 RTX 3090", 2, "RTX3090"},
                                           {"4070S+4070 Super", 2, "RTX4070-Super"},
                                           {"4090 48GB", 1, "RTX4090 with 48 GB"},
                                           {"2x2080ti-22G", 2, "RTX2080Ti with 22 GB"}}) {
    const Hardware hardware = describe_hardware(gpus(typed));
    ASSERT_EQ(std::ssize(hardware.ranks), count) << typed;
    EXPECT_EQ(hardware.ranks.back().name, name);
  }
  const RankHardware resized = describe_hardware(gpus("2080ti 22G")).ranks.front();
  EXPECT_EQ(resized.budget, gib(22) - mib(600));
  EXPECT_EQ(resized.compute_capability, 75);
  EXPECT_THAT(refusal([] { describe_hardware(gpus("0,1")); }), HasSubstr("CUDA_VISIBLE_DEVICES"));
}

TEST(DescribedHardware, RefusesNonsense) {
  for (const char* text : {"8xH900", "0xH200", "8", "4x24", "x", ",", "9223372036854775807xT4", "-1x24GiB"}) {
    EXPECT_THAT(refusal([&] { describe_hardware(gpus(text)); }), HasSubstr("--gpus: ")) << text;
  }
  EXPECT_THAT(refusal([] { describe_hardware(gpus("8xH200", 1 << 30)); }), HasSubstr("--nodes"));
}

TEST(CpuBudgets, DivideTheRamAndNeverExceedIt) {
  const auto divided = [](std::vector<Bytes> device, std::optional<Bytes> host) {
    Hardware hardware = test::cpu_ranks(2, {});
    hardware.nodes[0].memory = Bytes{10'000'000'000};
    ResourceSettings resources;
    resources.device_memory = std::move(device);
    resources.host_memory = host;
    hardware = with_budgets(hardware, resources);
    return std::pair{(hardware.ranks[0].budget + hardware.ranks[1].budget).count,
                     hardware.nodes[0].host.value_or(Bytes{}).count};
  };
  const auto [device, host] = divided({}, {});
  EXPECT_EQ(device + host, 8'000'000'000);
  EXPECT_LT(host, mib(256).count);
  using Pair = std::pair<int64_t, int64_t>;
  EXPECT_EQ(divided({{1'000'000'000}}, {}), Pair(2'000'000'000, 6'000'000'000));
  EXPECT_EQ(divided({}, Bytes{3'000'000'000}), Pair(5'000'000'000, 3'000'000'000));
  EXPECT_EQ(divided({{1'000'000'000}, {500}}, gib(999)), Pair(1'000'000'500, 8'999'999'500));
  const auto [all_device, rest] = divided({gib(999)}, gib(999));
  EXPECT_LE(all_device + rest, 10'000'000'000);
  EXPECT_GT(rest, 0);
}

TEST(ProbedHardware, SurvivesTheExchangeBetweenRanks) {
  const TempDir dir;
  Job job;
  job.resources.device = DeviceKind::kCpu;
  job.resources.offload_dir = dir.path() / "not" / "yet";
  job.output.dir = dir.path();
  setenv("SHARDFIT_CACHE", dir.path().c_str(), 1);  // Not the rates of the user's own cache.
  const Hardware here = probe_hardware(job, 2);
  EXPECT_TRUE(here.nodes[0].one_disk);
  EXPECT_NEAR(here.nodes[0].offload_disk.value_or(Bytes{}).count, std::filesystem::space(dir.path()).available, 1e9);

  const Hardware joined =
      join_hardware_reports({hardware_report(here, 0, 0), hardware_report(here, 1, 0), hardware_report(here, 0, 5)});
  EXPECT_EQ(joined.ranks[1], here.ranks[1]);
  EXPECT_EQ(joined.ranks[2].node, 1);
  EXPECT_THAT(joined.nodes, testing::ElementsAre(here.nodes[0], here.nodes[0]));
  EXPECT_THROW(join_hardware_reports({"0 1 2"}), RunError);
  const std::string gpu = hardware_report(describe_hardware(gpus("H200")), 0, 1);
  EXPECT_THAT(refusal([&] { join_hardware_reports({hardware_report(here, 0, 0), gpu}); }), HasSubstr("rank 1 on cuda"));
}

}  // namespace
}  // namespace shardfit
