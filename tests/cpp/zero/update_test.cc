// Gather, reduce and update on real processes, against AdamW written out in fp64.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "base/line.h"
#include "base/random.h"
#include "comm/rendezvous.h"
#include "support/files.h"
#include "zero/optimizer.h"
#include "zero/shared_buffers.h"

namespace shardfit {
namespace {

constexpr int kGroups = 3;
constexpr int kSweeps = 2;
constexpr int64_t kGroupElements = 8 * kBlockElements;
constexpr double kLearningRate = 0.01;
constexpr double kLossScale = 4;
constexpr Optimizer::Settings kAdam{
    .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-3, .weight_decay = 0.3, .max_grad_norm = 20};

using Values = std::vector<double>;                  // Of one group.
using Step = std::array<std::vector<int>, kSweeps>;  // The groups that each sweep adds to.

const std::vector<Segment> kSegments{{.name = "matrix", .offset = 0, .elements = 9001},
                                     {.name = "norm", .offset = 9024, .elements = 100, .decay = false},
                                     {.name = "faster", .offset = 9152, .elements = 7000, .rate = 3}};

// Whole numbers from -8 to 8, so that their sums are exact in any order, in bf16 too. The gaps hold zeros.
Values numbers(std::initializer_list<int> identity) {
  std::uint64_t key = 1;
  for (const int part : identity) key = random_bits(key, part);
  Values values(kGroupElements);
  for (const Segment& segment : kSegments) {
    for (int64_t i = segment.offset; i < segment.offset + segment.elements; ++i) {
      values[i] = static_cast<double>(random_bits(key, i) % 17) - 8;
    }
  }
  return values;
}

Tensor floats_of(const Values& values) {
  Tensor floats = at::empty({std::ssize(values)}, at::kFloat);
  std::ranges::copy(values, floats.data_ptr<float>());
  return floats;
}

double squares_of(const Values& values, Range range) {
  double sum = 0;
  for (int64_t i = range.begin; i < range.end; ++i) sum += values[i] * values[i];
  return sum;
}

// One group's state.
struct PlainAdam {
  Values weights;
  Values first = Values(kGroupElements);
  Values second = Values(kGroupElements);

  void update(const Values& scaled_gradient, double norm, int step) {
    for (const Segment& segment : kSegments) {
      const double rate = kLearningRate * segment.rate;
      for (int64_t i = segment.offset; i < segment.offset + segment.elements; ++i) {
        const double gradient = scaled_gradient[i] / kLossScale * std::min(1.0, kAdam.max_grad_norm / (norm + 1e-6));
        first[i] = kAdam.beta1 * first[i] + (1 - kAdam.beta1) * gradient;
        second[i] = kAdam.beta2 * second[i] + (1 - kAdam.beta2) * gradient * gradient;
        if (segment.decay) weights[i] *= 1 - rate * kAdam.weight_decay;
        weights[i] -= rate * first[i] / (1 - std::pow(kAdam.beta1, step)) /
                      (std::sqrt(second[i] / (1 - std::pow(kAdam.beta2, step))) + kAdam.epsilon);
      }
    }
  }
};

struct Arrangement {
  std::string name;
  Placement placement;
  std::vector<int> offloading = {};  // These ranks spread each array over the three tiers.
  bool streamed_update = false;
};

void PrintTo(const Arrangement& arrangement, std::ostream* out) { *out << arrangement.name; }

std::vector<RankPlacement> placements_of(const Arrangement& arrangement) {
  const Placement& placement = arrangement.placement;
  constexpr int64_t kAll = kGroups * kGroupElements;
  std::vector<RankPlacement> ranks;
  for (int rank = 0; rank < placement.ranks; ++rank) {
    const auto spread = [&](int64_t elements) {
      const int64_t quarter =
          std::ranges::count(arrangement.offloading, rank) * round_down(elements / 4, kBlockElements);
      return Spread{quarter == 0 ? elements : quarter, quarter == 0 ? 0 : elements - 2 * quarter, quarter};
    };
    ranks.push_back({.masters = spread(placement.master_elements(kAll)),
                     .replica = spread(placement.replica_elements(kAll)),
                     .gradients = spread(placement.gradient_elements(kAll)),
                     .moments = spread(placement.moment_elements(kAll))});
  }
  return ranks;
}

constexpr int64_t kLoanSlots = 12;

std::vector<BufferRequest> requests_of(const Arrangement& arrangement, const RankPlacement& rank) {
  const Placement& placement = arrangement.placement;
  constexpr Bytes kChunk = kFloatSize * kBlockElements;
  std::vector<BufferRequest> requests{
      {"weight_ring", Tier::kDevice, size_of(placement.compute) * (kRingSlots * kGroupElements)},
      {"gradient_ring", Tier::kDevice, kFloatSize * (kRingSlots * kGroupElements)},
      {"gradient_chunks", Tier::kDevice, kChunk},
      {"received_shard", Tier::kDevice, kFloatSize * (kGroupElements / placement.shard_ranks())},
      {"staging", Tier::kHost, kChunk * kLoanSlots}};
  if (arrangement.streamed_update) requests.push_back({"update_ring", Tier::kDevice, kChunk * (4 * kUpdateSlots)});
  const auto add = [&requests](std::string_view name, const Spread& spread, DType type) {
    requests.push_back({name, Tier::kDevice, size_of(type) * spread.device});
    requests.push_back({name, Tier::kHost, size_of(type) * spread.host});
    requests.push_back({name, Tier::kDisk, size_of(type) * spread.disk});
  };
  add("masters", rank.masters, DType::kFloat32);
  add("replica", rank.replica, placement.compute);
  add("gradients", rank.gradients, placement.gradient);
  add("first_moments", rank.moments, DType::kFloat32);
  add("second_moments", rank.moments, DType::kFloat32);
  return requests;
}

// One rank's state, and the plain form of all ranks' beside it.
class Trainee {
 public:
  Trainee(const Arrangement& arrangement, Collectives& world, const Path& folder)
      : world_(world),
        sharding_(std::vector<Group>(kGroups, {kSegments, kGroupElements}), arrangement.placement, world.rank()),
        teams_(world, arrangement.placement.shards()),
        requests_(requests_of(arrangement, placements_of(arrangement)[world.rank()])),
        memory_(*backend_, requests_, folder,
                share_buffers(placements_of(arrangement), requests_, sharding_, {{}, arrangement.placement, 0},
                              teams_.shard_group())) {
    for (int group = 0; group < kGroups; ++group) {
      const Values& initial = plain_.emplace_back(PlainAdam{numbers({group})}).weights;
      weights_.publish(group, mover_.store(weights_.masters(), weights_.owned_masters(group),
                                           slice(floats_of(initial), sharding_.owned(group)), {}));
    }
  }

  void train(const Step& step) {
    const int number = static_cast<int>(optimizer_.updates()) + 1;
    std::vector<Values> sums(kGroups, Values(kGroupElements));
    gradients_.start_step(number);
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      for (const int group : step[sweep]) {
        add(group, numbers({number, sweep, group, world_.rank()}), /*last=*/sweep == kSweeps - 1);
        for (int rank = 0; rank < world_.size(); ++rank) {
          std::ranges::transform(sums[group], numbers({number, sweep, group, rank}), sums[group].begin(), std::plus());
        }
      }
    }
    gradients_.finish_step();
    wait_for_all();

    double all = 0;
    double owned = 0;
    for (int group = 0; group < kGroups; ++group) {
      all += squares_of(sums[group], {0, kGroupElements});
      owned += squares_of(sums[group], sharding_.owned(group));
    }
    EXPECT_EQ(squares_.sum().item<double>(), owned) << "in step " << number;
    squares_.zero_();
    const double norm = std::sqrt(all) / kLossScale;
    optimizer_.update(kLearningRate, norm, kLossScale);
    for (int group = 0; group < kGroups; ++group) plain_[group].update(sums[group], norm, number);
  }

  void check_weights() {
    wait_for_all();
    for (int group = 0; group < kGroups; ++group) {
      const Tensor masters = at::empty({kGroupElements}, at::kFloat);
      const Tensor own = slice(masters, sharding_.owned(group));
      streams_.synchronize(mover_.fetch(own, weights_.masters(), weights_.owned_masters(group), {}));
      teams_.shard_group().all_gather(masters);
      // The weights reach 8, where fp32 has steps of 1e-6. An update moves them by about kLearningRate.
      EXPECT_LT((masters - floats_of(plain_[group].weights)).abs().max().item<double>(), 5e-6) << "group " << group;

      Collectives& replicas = teams_.replicas();
      const Tensor copies = masters.repeat({replicas.size()});
      replicas.all_gather(copies);
      EXPECT_TRUE(copies.equal(masters.repeat({replicas.size()}))) << "the replicas differ in group " << group;

      weights_.expect({group});
      const Lease whole = weights_.acquire(group);
      streams_.synchronize(whole.ready);
      EXPECT_TRUE(whole.tensor.equal(masters.to(scalar_type(sharding_.placement().compute)))) << "group " << group;
      weights_.release({});
    }
  }

 private:
  // As a backward does, it first waits for the group's weights.
  void add(int group, const Values& term, bool last) {
    weights_.expect({group});
    const Event gathered = weights_.acquire(group).ready;
    const Gradients::Open open = gradients_.open(group);
    const Event added = streams_.compute.run(gathered + open.lease.ready, [open, term = floats_of(term)] {
      if (open.blank) open.lease.tensor.zero_();
      open.lease.tensor.add_(term);
    });
    weights_.release(added);
    gradients_.close(group, added, last);
  }

  void wait_for_all() {
    streams_.synchronize(streams_.everything());
    world_.all_gather(at::zeros({world_.size()}));
  }

  Collectives& world_;
  std::unique_ptr<Backend> backend_ = make_cpu_backend();
  Sharding sharding_;
  Teams teams_;
  std::vector<BufferRequest> requests_;
  Memory memory_;
  Streams streams_{*backend_, 1};
  Mover mover_{streams_, memory_.buffer("staging", at::kByte, Tier::kHost), kLoanSlots};
  RankContext context_{sharding_, memory_, streams_, mover_, world_, teams_};
  Tensor squares_ = at::zeros({2}, at::kDouble);
  Weights weights_ = Weights::trained(context_);
  Gradients gradients_{context_, squares_.narrow(0, 0, 1), squares_.narrow(0, 1, 1), /*seed=*/1};
  Optimizer optimizer_{context_, weights_, gradients_, kAdam};
  std::vector<PlainAdam> plain_;
};

// Each shard group is a node of its own, so replicas meet over Gloo.
void train_on_all_ranks(const Arrangement& arrangement, const std::vector<Step>& steps) {
  const Placement& placement = arrangement.placement;
  const test::TempDir folder;
  const Listener listener(/*loopback_only=*/true);
  const auto run_rank = [&](int rank) {
    setenv("SHARDFIT_STREAM_JITTER", std::to_string(rank).c_str(), 1);
    const Rendezvous rendezvous({.rank = rank,
                                 .size = placement.ranks,
                                 .node = rank / placement.shard_ranks(),
                                 .port = listener.port,
                                 .listener = fcntl(listener.socket.descriptor(), F_DUPFD_CLOEXEC, 0)},
                                std::chrono::seconds(60));
    const std::unique_ptr<Collectives> world =
        placement.ranks == 1 ? std::make_unique<NoCollectives>() : connect_cpus(rendezvous);
    Trainee trainee(arrangement, *world, folder.path());
    for (const Step& step : steps) trainee.train(step);
    trainee.check_weights();
  };

  std::fflush(stdout);
  std::vector<pid_t> children;
  for (int rank = 0; rank < placement.ranks; ++rank) {
    if (children.emplace_back(fork()) != 0) continue;
    EXPECT_NO_THROW(run_rank(rank));
    std::fflush(stdout);
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

const Step kEveryGroup{{{0, 1, 2}, {0, 1, 2}}};

TEST(Update, OfOneRankIsAdamW) { train_on_all_ranks({}, {kEveryGroup}); }

class AnyPlacement : public testing::TestWithParam<Arrangement> {};

// A group that is left out follows at once on an update that still reads its last gradient.
TEST_P(AnyPlacement, IsAdamWOnTheStepsSumWhicheverGroupsItsSweepsOpen) {
  const Step no_group{};
  const Step not_1_and_2_only_at_first{{{0, 2}, {0}}};
  const Step only_at_last{{{}, {2, 1}}};
  train_on_all_ranks(GetParam(), {kEveryGroup, not_1_and_2_only_at_first, only_at_last, no_group, kEveryGroup});
}

constexpr DType kBf16 = DType::kBFloat16;

INSTANTIATE_TEST_SUITE_P(
    Update, AnyPlacement,
    testing::Values(
        Arrangement{"OneRank", {}}, Arrangement{"OneRankOffloaded", {}, {0}},
        Arrangement{"OneRankStreamedBf16", {.compute = kBf16, .gradient = kBf16}, {0}, true},
        Arrangement{"Stage0", {.ranks = 2}, {1}}, Arrangement{"Stage1", {.ranks = 2, .stage = 1}, {0}},
        Arrangement{"Stage2Shared", {.ranks = 2, .stage = 2, .compute = kBf16, .gradient = kBf16}},
        Arrangement{"Stage3Shared", {.ranks = 2, .stage = 3}},
        Arrangement{"Stage1Replicas", {.ranks = 4, .stage = 1, .replicas = 2}},
        Arrangement{"Stage1ReplicasOffloaded", {.ranks = 4, .stage = 1, .compute = kBf16, .replicas = 2}, {1, 2}},
        Arrangement{"Stage2ReplicasShared", {.ranks = 4, .stage = 2, .replicas = 2}},
        Arrangement{"Stage2ReplicasOffloaded",
                    {.ranks = 4, .stage = 2, .compute = kBf16, .gradient = kBf16, .replicas = 2},
                    {1, 2}},
        Arrangement{"Stage3ReplicasStreamed", {.ranks = 4, .stage = 3, .compute = kBf16, .replicas = 2}, {0, 3}, true}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace shardfit
