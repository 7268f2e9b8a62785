#include "dataset/row_tally.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "rows/media_files.h"
#include "rows/texts.h"

namespace shardfit {
namespace {

constexpr double kMostUnreadable = 0.1;
constexpr double kMostLost = 0.5;

struct Loss {
  int64_t count;
  int64_t total;
  double usual_limit;
  const char* what;

  double share() const { return total == 0 ? 0 : static_cast<double>(count) / static_cast<double>(total); }
  int64_t percent() const { return total == 0 ? 0 : (100 * count + total - 1) / total; }  // Rounded up.
};

}  // namespace

void check_losses(const RowTally& tally, const DataSettings& settings, const std::vector<std::string>& warnings) {
  const std::array losses = {Loss{tally.unreadable, tally.read, kMostUnreadable, "rows cannot be read"},
                             Loss{tally.left_out(), tally.read, kMostLost, "rows would be left out"},
                             Loss{tally.drawn_and_lost, tally.drawn, kMostLost, "sampled rows would be left out"},
                             Loss{tally.tokens_left_over, tally.tokens_left_over + tally.tokens_in_blocks, kMostLost,
                                  "tokens fill no block (lower `cutoff_len`, or set `packing: false`)"}};
  const double enough = static_cast<double>(std::ranges::max(losses, {}, &Loss::share).percent()) / 100;
  for (const std::string& warning : warnings) {
    const std::size_t cause = warning.find(kLeftOutBecause);
    if (settings.max_dropped_rows || cause == std::string::npos || !contains(warning, kNeverTrainedOn)) continue;
    throw UserError(fmt::format(
        "{} cannot be used, because {} Remove such rows, or set `max_dropped_rows` to {:g} to go on without them.",
        warning.substr(0, cause), warning.substr(cause + kLeftOutBecause.size()), enough));
  }
  for (const Loss& loss : losses) {
    const double limit = settings.max_dropped_rows.value_or(loss.usual_limit);
    if (loss.share() <= limit) continue;
    std::string causes;
    for (const std::string& warning : warnings) {
      if (contains(warning, kLeftOutBecause)) causes += " " + warning;
    }
    throw UserError(
        fmt::format("{} of the {} {}, which is over {:g}%.{} Correct that, or set `max_dropped_rows` to {:g} to go on "
                    "without them.",
                    with_commas(loss.count), with_commas(loss.total), loss.what, 100 * limit, causes, enough));
  }
}

}  // namespace shardfit
