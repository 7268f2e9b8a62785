#include "base/json_object.h"

#include <nlohmann/json.hpp>
#include <string_view>
#include <unordered_map>

namespace shardfit {

Json object_of(std::vector<std::pair<std::string, Json>> members) {
  Json::object_t object;  // A vector, which copies its values as it grows.
  object.reserve(members.size());
  std::unordered_map<std::string_view, Json*> places;
  for (auto& [name, value] : members) {
    Json*& place = places[name];
    if (place == nullptr) place = &object.emplace_back(name, nullptr).second;
    *place = std::move(value);
  }
  return object;
}

}  // namespace shardfit
