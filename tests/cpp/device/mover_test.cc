#include "device/mover.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <future>
#include <numeric>
#include <random>

#include "device/memory.h"
#include "support/files.h"

namespace shardfit {
namespace {

constexpr int64_t kBlock = 2048;  // Elements.
constexpr int64_t kSlots = 4;
constexpr Bytes kBlockBytes = size_of(DType::kFloat32) * kBlock;

// An fp32 array of that many blocks in each tier, a device buffer as long, and staging slots of two blocks.
struct Rig {
  Rig(int64_t device, int64_t host, int64_t disk)
      : memory(*backend,
               {{"array", Tier::kDevice, kBlockBytes * device},
                {"array", Tier::kHost, kBlockBytes * host},
                {"array", Tier::kDisk, kBlockBytes * disk},
                {"work", Tier::kDevice, kBlockBytes * (device + host + disk)},
                {"staging", Tier::kHost, kBlockBytes * 2 * kSlots}},
               folder.path()) {}

  test::TempDir folder;
  std::unique_ptr<Backend> backend = make_cpu_backend();
  Memory memory;
  TieredArray array = memory.array("array", DType::kFloat32);
  Tensor work = memory.buffer("work", at::kFloat);
  Streams streams{*backend, 1};
  Mover mover{streams, memory.buffer("staging", at::kByte, Tier::kHost), kSlots};
};

// The model is a plain tensor that gets the same operations at once.
TEST(Mover, AnySequenceOfCopiesActsLikeAPlainArrayHoweverTheStreamsAreDelayed) {
  for (int seed = 0; seed < 12; ++seed) {
    setenv("SHARDFIT_STREAM_JITTER", std::to_string(seed).c_str(), 1);
    std::mt19937 random(seed);
    const auto below = [&random](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const std::array blocks = {below(4), below(4), 1 + below(4)};
    Rig rig(blocks[0], blocks[1], blocks[2]);
    const int64_t all = std::reduce(blocks.begin(), blocks.end());
    const Tensor model = at::zeros({all * kBlock});

    Event last;
    for (int turn = 1; turn <= 20; ++turn) {
      const int64_t first = below(all);
      const Range range{first * kBlock, (first + 1 + below(all - first)) * kBlock};
      if (turn % 2 == 0) {
        const Tensor values = at::arange(range.size(), at::kFloat).add_(turn);
        const Tensor source = rig.work.narrow(0, 0, range.size());
        last = rig.streams.compute.run(last, [source, values] { source.copy_(values); });
        last = rig.mover.store(rig.array, range, source, last);
        slice(model, range).copy_(values);
        continue;
      }
      const Event before = last;
      for (const Range chunk : chunks_of(range, rig.mover.loan_elements())) {
        const Mover::Loan loan = rig.mover.borrow(rig.array, chunk, Mover::Access::kReadWrite, before);
        last += rig.mover.give_back(loan, rig.streams.host.run(loan.ready, [values = loan.tensor] { values.mul_(2); }));
      }
      slice(model, range).mul_(2);
    }

    rig.streams.synchronize(rig.mover.fetch(rig.work, rig.array, {0, all * kBlock}, last));
    EXPECT_TRUE(rig.work.equal(model)) << "seed " << seed;
    const Tensor narrow = rig.work.view(at::kBFloat16).narrow(0, 0, all * kBlock);
    rig.streams.synchronize(rig.mover.fetch(narrow, rig.array, {0, all * kBlock}, {}));
    EXPECT_TRUE(narrow.equal(model.to(at::kBFloat16))) << "seed " << seed;
  }
  unsetenv("SHARDFIT_STREAM_JITTER");
}

TEST(Mover, ACastForAnUploadDoesNotQueueBehindTheHostsArithmetic) {
  Rig rig(1, 1, 0);
  std::promise<void> uploaded;
  std::future_status seen = std::future_status::timeout;
  const Event update =
      rig.streams.host.run({}, [&] { seen = uploaded.get_future().wait_for(std::chrono::minutes(1)); });
  const Tensor narrow = rig.work.view(at::kBFloat16).narrow(0, 0, kBlock);
  rig.streams.compute.run(rig.mover.fetch(narrow, rig.array, {kBlock, 2 * kBlock}, {}), [&] { uploaded.set_value(); });
  rig.streams.synchronize(update + rig.streams.compute.last());
  EXPECT_EQ(seen, std::future_status::ready);
}

TEST(Streams, EachKeepsItsOwnCountOfThreads) {
  const int before = at::get_num_threads();
  at::set_num_threads(5);
  const auto backend = make_cpu_backend();
  Streams streams(*backend, 3);
  const auto threads_of = [&streams](Stream& stream) {
    int threads = 0;
    streams.synchronize(stream.run({}, [&threads] {
      at::zeros({1 << 16}).add_(1);
      threads = at::get_num_threads();
    }));
    return threads;
  };
  EXPECT_EQ(threads_of(streams.compute), 3);
  EXPECT_EQ(threads_of(streams.exchange), 1);
  EXPECT_EQ(threads_of(streams.upload), 1);
  at::set_num_threads(before);
}

TEST(Streams, OnlyThatOfTheCollectivesIsGivenPriority) {
  struct Recorder : Backend {
    void attach_thread(bool /*device_queue*/) override {}
    void prioritize_queue() override { urgent.set_value(std::this_thread::get_id()); }  // Throws the second time.
    std::unique_ptr<DeviceMarker> mark(bool /*timed*/) override { return nullptr; }
    Tensor allocate(Tier /*tier*/, Bytes /*size*/) override { return {}; }
    Bytes measured_peak() override { return {}; }
    std::promise<std::thread::id> urgent;
  } backend;
  std::thread::id exchange;
  Streams streams(backend, 1);
  for (Stream* other : {&streams.compute, &streams.upload, &streams.download}) other->run({}, [] {});
  streams.exchange.run({}, [&exchange] { exchange = std::this_thread::get_id(); });
  streams.synchronize(streams.everything());
  auto urgent = backend.urgent.get_future();
  ASSERT_EQ(urgent.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_EQ(urgent.get(), exchange);
}

TEST(Streams, NothingRunsAfterAFailureAndEveryWaitReportsIt) {
  Rig rig(1, 1, 1);
  bool ran = false;
  const Event failed = rig.streams.disk_read.run({}, [] { throw RunError("a bad sector"); });
  const Event dependent = rig.streams.compute.run(failed, [&ran] { ran = true; });

  EXPECT_THROW(rig.streams.synchronize(dependent), RunError);
  EXPECT_THROW(rig.streams.synchronize({}), RunError);
  EXPECT_FALSE(ran);
}

TEST(Streams, HostMemoryOnADeviceStreamIsAnErrorAsOnAGpu) {
  Rig rig(1, 1, 0);
  const Tensor host = rig.array.view(Tier::kHost, {kBlock, 2 * kBlock});
  const auto use = [&host] { check_operands("op", {&host}); };

  EXPECT_NO_THROW(rig.streams.synchronize(rig.streams.host.run({}, use)));
  EXPECT_THROW(rig.streams.synchronize(rig.streams.compute.run({}, use)), std::logic_error);
}

TEST(Memory, TheOffloadFileLeavesNoTraceAndStaleOnesAreRemoved) {
  const test::TempDir folder;
  folder.write("shardfit-offload-stale1", "");
  const Path other = folder.write("shardfit-offload-7.yaml", "the user's");
  const auto backend = make_cpu_backend();
  const Memory memory(
      *backend, {{"a", Tier::kDevice, kBlockBytes}, {"a", Tier::kHost, kBlockBytes}, {"a", Tier::kDisk, kBlockBytes}},
      folder.path());

  const std::vector<Path> left(std::filesystem::directory_iterator(folder.path()), {});
  EXPECT_THAT(left, testing::ElementsAre(other));
}

}  // namespace
}  // namespace shardfit
