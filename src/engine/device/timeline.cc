#include "device/timeline.h"

#include <algorithm>
#include <chrono>
#include <iterator>

#include "device/trace_file.h"

namespace shardfit {
namespace {

constexpr std::size_t kMostIssued = 8192;  // Under 1 MiB.

}  // namespace

Timeline::Timeline(Backend& backend) : backend_(backend) { drop_anchor(); }

Timeline::~Timeline() = default;

double Timeline::now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int Timeline::add_lane(const char* name) {
  lanes_.emplace_back(name);
  busy_seconds_.push_back(0);
  return static_cast<int>(lanes_.size()) - 1;
}

void Timeline::trace_to(const Path& file, int rank) { trace_ = std::make_unique<TraceFile>(file, rank, lanes_); }

void Timeline::begin_step(int64_t step) {
  step_ = step;
  if (!first_step_start_) first_step_start_ = now();
}

void Timeline::record(Issued task) {
  const std::lock_guard lock(mutex_);
  issued_.push_back(std::move(task));
}

void Timeline::settle() {
  account_for(take(SIZE_MAX));
  drop_anchor();
}

void Timeline::trim() {
  std::unique_lock lock(mutex_);
  const std::size_t count = issued_.size();
  lock.unlock();
  if (count > kMostIssued) account_for(take(count - kMostIssued / 2));
}

void Timeline::drop_anchor() {
  anchor_ = backend_.mark(/*timed=*/true);
  anchor_time_ = now();
}

// Up to `count` of the oldest tasks.
std::vector<Span> Timeline::take(std::size_t count) {
  std::unique_lock lock(mutex_);
  const auto last = issued_.begin() + static_cast<std::ptrdiff_t>(std::min(count, issued_.size()));
  std::vector<Issued> taken(std::make_move_iterator(issued_.begin()), std::make_move_iterator(last));
  issued_.erase(issued_.begin(), last);
  lock.unlock();

  // The anchor and these markers lie far behind the work that is queued. block_host() only makes that certain.
  if (anchor_) anchor_->block_host();
  std::vector<Span> spans;
  spans.reserve(taken.size());
  for (auto& [span, started, ended] : taken) {
    if (started) {
      ended->block_host();
      span.start = anchor_time_ + started->seconds_since(*anchor_);
      span.end = span.start + ended->seconds_since(*started);
    }
    spans.push_back(span);
  }
  return spans;
}

void Timeline::account_for(std::vector<Span> spans) {
  for (const Span& span : spans) busy_seconds_[span.lane] += span.end - span.start;
  charge(spans);
  if (!trace_ || !first_step_start_) return;
  std::erase_if(spans, [start = *first_step_start_](const Span& span) { return span.step == 0 && span.end < start; });
  trace_->append(spans);
}

void Timeline::charge(const std::vector<Span>& spans) {
  struct Edge {
    double time;
    Phase phase;
    int change;
  };
  std::vector<Edge> edges;
  for (const Span& span : spans) {
    if (span.step == 0 || span.activity.phase == Phase::kNone) continue;
    edges.push_back({std::max(span.start, charged_until_), span.activity.phase, 1});
    edges.push_back({std::max(span.end, charged_until_), span.activity.phase, -1});
  }
  std::ranges::sort(edges, {}, &Edge::time);

  std::array<int, kPhaseCount> under_way{};
  for (const Edge& edge : edges) {
    const auto first = std::ranges::find_if(under_way, [](int tasks) { return tasks > 0; }) - under_way.begin();
    if (first < kPhaseCount) phase_seconds_[first] += edge.time - charged_until_;
    charged_until_ = edge.time;
    under_way[static_cast<int>(edge.phase)] += edge.change;
  }
}

}  // namespace shardfit
