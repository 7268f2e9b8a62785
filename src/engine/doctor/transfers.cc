// Copies, collectives and the disk: whether what arrives is what was sent, and how fast.
#include <ATen/ops/arange.h>
#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "base/error.h"
#include "device/offload_file.h"
#include "doctor/workbench.h"

namespace shardfit {
namespace {

Check judged(const char* area, const char* name, int64_t wrong, int64_t all) {
  if (wrong == 0) return {area, name, CheckResult::kPassed, ""};
  return {area, name, CheckResult::kFailed, fmt::format("{} of {} values arrived wrong", wrong, all)};
}

std::span<std::uint32_t> words_of(const Tensor& host) {
  return {static_cast<std::uint32_t*>(host.data_ptr()), host.nbytes() / sizeof(std::uint32_t)};
}

// No two words are alike, so a block that lands in the wrong place shows.
std::uint32_t pattern_at(std::size_t index) { return static_cast<std::uint32_t>(index + 1) * 2654435761U; }

void write_pattern(std::span<std::uint32_t> words) {
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = pattern_at(i);
}

Check judge_pattern(const char* area, const char* name, std::span<const std::uint32_t> words) {
  int64_t wrong = 0;
  for (std::size_t i = 0; i < words.size(); ++i) wrong += words[i] == pattern_at(i) ? 0 : 1;
  return judged(area, name, wrong, std::ssize(words));
}

// Small whole numbers, which bf16 holds and fp32 sums exactly.
Tensor counting(const Tensor& like, int rank) {
  constexpr int kPeriod = 251;
  return at::arange(like.numel(), like.options().dtype(at::kInt))
      .add(rank * 7)
      .remainder(kPeriod)
      .to(like.scalar_type());
}

int64_t count_wrong(const Tensor& actual, const Tensor& expected) { return actual.ne(expected).sum().item<int64_t>(); }

Check check_all_gather(Workbench& bench, const char* name, const Tensor& whole) {
  Collectives& collectives = bench.collectives;
  int64_t wrong = 0;
  bench.run(bench.streams.exchange, [&] {
    const Tensor own = collectives.shard(whole, collectives.rank());
    whole.fill_(-1);
    own.copy_(counting(own, collectives.rank()));
    collectives.all_gather(whole);
    for (int rank = 0; rank < collectives.size(); ++rank) {
      wrong += count_wrong(collectives.shard(whole, rank), counting(own, rank));
    }
  });
  return judged("collectives", name, wrong, whole.numel());
}

Check check_reduce_scatter(Workbench& bench, const Tensor& whole, const Tensor& scratch) {
  Collectives& collectives = bench.collectives;
  const Tensor own = collectives.shard(whole, collectives.rank());
  int64_t wrong = 0;
  bench.run(bench.streams.exchange, [&] {
    const Tensor expected = own.clone().zero_();
    for (int rank = 0; rank < collectives.size(); ++rank) {
      collectives.shard(whole, rank).copy_(counting(own, collectives.rank() + 2 * rank));
      expected.add_(counting(own, rank + 2 * collectives.rank()));
    }
    collectives.reduce_scatter(whole, scratch);
    wrong = count_wrong(own, expected);
  });
  return judged("collectives", "reduce-scatter", wrong, own.numel());
}

}  // namespace

void examine_copies(Workbench& bench, Checkup& checkup) {
  const Tensor device = bench.room(at::kByte);
  const Tensor host = bench.room(at::kByte, Tier::kHost);
  write_pattern(words_of(host));
  bench.streams.synchronize(bench.mover.upload(device, host, {}));
  std::ranges::fill(words_of(host), 0);
  bench.streams.synchronize(bench.mover.download(host, device, {}));
  checkup.checks.push_back(judge_pattern("copies", "host to device and back", words_of(host)));

  // In pieces, as a job copies, and one way at a time.
  const int64_t piece = (bench.on_gpu() ? mib(16) : mib(4)).count;
  int64_t at = 0;
  Event done;
  checkup.rates.host_copy = 2.0 * piece / bench.seconds_of([&] {
    const Range up = Range{0, piece}.shifted(at);
    const Range down = up.shifted(piece);
    at = down.end % device.numel();
    done = bench.mover.download(slice(host, down), slice(device, down),
                                bench.mover.upload(slice(device, up), slice(host, up), done));
    return done;
  });
}

void examine_collectives(Workbench& bench, Checkup& checkup) {
  Collectives& collectives = bench.collectives;
  const int ranks = collectives.size();
  if (ranks == 1) {
    checkup.checks.push_back({"collectives", "all", CheckResult::kSkipped, "one rank has none"});
    return;
  }
  // About a layer's worth at a time, from places that the caches do not hold. The room's first part is scratch.
  const Bytes size = std::min(bench.on_gpu() ? mib(128) : mib(16), bench.room_size() / 4);
  const int64_t elements = round_down(size.count / 4, int64_t{64} * ranks);
  const Tensor room = bench.room(at::kFloat);
  const int64_t places = room.numel() / elements - 1;
  const Tensor scratch = room.narrow(0, 0, elements / ranks);
  int64_t turn = 0;
  const auto next = [&] { return room.narrow(0, (1 + turn++ % places) * elements, elements); };
  const Tensor sums = bench.room(at::kDouble).narrow(0, 0, int64_t{8} * ranks);

  checkup.checks.push_back(check_all_gather(bench, "all-gather of fp32", next()));
  checkup.checks.push_back(check_all_gather(bench, "all-gather of fp16", next().view(at::kHalf)));
  checkup.checks.push_back(check_all_gather(bench, "all-gather of a few fp64", sums));
  checkup.checks.push_back(check_reduce_scatter(bench, next(), scratch));

  Stream& exchange = bench.streams.exchange;
  bench.run(exchange, [&] { room.zero_(); });
  const double seconds = bench.seconds_of(exchange, [&] {
    collectives.all_gather(next());
    collectives.reduce_scatter(next(), scratch);
  });
  const double rate = 2.0 * 4 * elements * (ranks - 1) / ranks / seconds;
  (ranks == bench.request.world.local_size ? checkup.rates.link : checkup.rates.network) = rate;
  checkup.rates.collective_seconds = bench.seconds_of(exchange, [&] { collectives.all_gather(sums); });
}

void examine_disk(Workbench& bench, Checkup& checkup) {
  const Path& folder = bench.request.disk_folder;
  const Tensor host = bench.room(at::kByte, Tier::kHost).narrow(0, 0, std::min(bench.room_size(), mib(128)).count);
  const std::vector<Range> pieces = chunks_of({0, host.numel()}, mib(4).count);
  write_pattern(words_of(host));
  bench.wait_for_all();
  if (folder.empty()) {
    checkup.checks.push_back({"disk", "all", CheckResult::kSkipped, "no --offload-dir was given"});
    return;
  }
  try {
    const File file = create_offload_file(folder, {host.numel()});
    const auto seconds_for = [&](const auto& transfer) {
      const double start = Timeline::now();
      for (const Range piece : pieces) transfer(Bytes{piece.begin}, slice(host, piece).data_ptr(), Bytes{piece.size()});
      file.sync();
      return Timeline::now() - start;
    };
    double seconds = seconds_for([&](Bytes at, const void* from, Bytes size) { file.write_at(at, from, size); });
    std::ranges::fill(words_of(host), 0);
    seconds += seconds_for([&](Bytes at, void* into, Bytes size) { file.read_at(at, into, size); });
    checkup.rates.disk = 2.0 * host.numel() / seconds;
    checkup.checks.push_back(judge_pattern("disk", "write and read back", words_of(host)));
    if ((fcntl(file.descriptor(), F_GETFL) & O_DIRECT) == 0) {
      checkup.checks.push_back(
          {"disk", "direct I/O", CheckResult::kSkipped, "this file system keeps the page cache in between"});
    }
  } catch (const RunError& error) {
    checkup.checks.push_back({"disk", "write and read back", CheckResult::kFailed, error.what()});
  }
}

}  // namespace shardfit
