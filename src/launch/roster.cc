#include "launch/roster.h"

#include <algorithm>

namespace shardfit {

Milliseconds Patience::beat() const { return std::min(Milliseconds(silence) / 8, Milliseconds(1000)); }

std::optional<Roster::Finding> Roster::advance(Milliseconds time) {
  time = std::min(time, 2 * patience_.beat());
  for (auto& [rank, member] : members_) {
    member.unheard += time;
    if (member.unheard >= patience_.silence) return Finding{Finding::Kind::kSilent, rank};
  }
  return std::ssize(members_) == ranks_ ? find_delay(time) : std::nullopt;
}

std::optional<Roster::Finding> Roster::find_delay(Milliseconds time) {
  const auto [last, first] =
      std::ranges::minmax_element(members_, {}, [](const auto& entry) { return entry.second.pulse.exchanges; });
  const std::int64_t fewest = last->second.pulse.exchanges;
  if (fewest != delay_.at || fewest == first->second.pulse.exchanges) {
    delay_ = {.at = fewest};
    return std::nullopt;
  }

  // An idle rank may be waiting for another that is as far behind. A pulse that is not fresh says nothing.
  const auto working = std::ranges::find_if(members_, [&](const auto& entry) {
    const Member& member = entry.second;
    return member.pulse.exchanges == fewest && (!member.pulse.idle || member.unheard > 4 * patience_.beat());
  });
  delay_.length += time;
  if (working == members_.end()) {
    delay_.idle += time;
    return delay_.idle >= patience_.silence ? std::optional(Finding{Finding::Kind::kStuck, last->first}) : std::nullopt;
  }
  delay_.idle = {};
  if (delay_.length >= patience_.work) return Finding{Finding::Kind::kTooSlow, working->first};
  if (delay_.length < 2 * patience_.silence || delay_.told) return std::nullopt;
  delay_.told = true;
  return Finding{Finding::Kind::kSlow, working->first};
}

}  // namespace shardfit
