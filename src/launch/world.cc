#include "launch/world.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int kMostRanks = 1 << 20;
constexpr int kLastPort = 65535;

std::string required(const char* name) {
  if (auto value = environment(name)) return *std::move(value);
  throw UserError(fmt::format(
      "RANK and WORLD_SIZE are set, but {} is not. Start the ranks with torchrun --no-python, or unset both.", name));
}

int number(const char* name, int least, int most, std::optional<int> fallback = std::nullopt) {
  if (fallback && !environment(name)) return *fallback;
  const std::string text = required(name);
  const auto value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    throw UserError(fmt::format("the environment variable {} is {}. Set it to a whole number from {} to {}.", name,
                                in_quotes(text), least, most));
  }
  return static_cast<int>(*value);
}

}  // namespace

std::optional<World> world_from_environment() {
  if (!environment("RANK") || !environment("WORLD_SIZE")) return std::nullopt;
  World world;
  world.size = number("WORLD_SIZE", 1, kMostRanks);
  world.rank = number("RANK", 0, world.size - 1);
  if (world.size == 1) return world;

  world.local_size = number("LOCAL_WORLD_SIZE", 1, world.size, number("LOCAL_SIZE", 1, world.size, world.size));
  world.local_rank = number("LOCAL_RANK", 0, world.local_size - 1);
  world.node = number("GROUP_RANK", 0, world.size - 1, world.rank / world.local_size);
  world.address = required("MASTER_ADDR");
  world.port = number("MASTER_PORT", 1, kLastPort);
  world.launcher_serves_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  world.attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0");
  return world;
}

}  // namespace shardfit
