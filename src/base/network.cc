#include "base/network.h"

#include <fmt/core.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/files.h"

namespace shardfit {
namespace {

// Connecting a datagram socket only looks up the route.
std::optional<std::string> source_of_route(const addrinfo& target) {
  const int descriptor = socket(target.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return std::nullopt;
  const File owner(descriptor, "a socket");
  sockaddr_storage local{};
  socklen_t size = sizeof(local);
  auto* generic = reinterpret_cast<sockaddr*>(&local);
  std::array<char, NI_MAXHOST> text{};
  if (connect(descriptor, target.ai_addr, target.ai_addrlen) != 0 || getsockname(descriptor, generic, &size) != 0 ||
      getnameinfo(generic, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return std::nullopt;
  }
  return text.data();
}

}  // namespace

std::string local_address_toward(const std::string& host) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), "1", &hints, &found);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* target = found; target != nullptr; target = target->ai_next) {
      if (target->ai_family != family) continue;
      if (std::optional<std::string> address = source_of_route(*target)) return *std::move(address);
    }
  }
  throw RunError(fmt::format(
      "cannot find a route to {}: {}. Check MASTER_ADDR, or name the network interface in GLOO_SOCKET_IFNAME.", host,
      status != 0 ? gai_strerror(status) : system_error_text()));
}

bool is_loopback(const std::string& numeric_address) {
  return numeric_address.starts_with("127.") || numeric_address == "::1";
}

}  // namespace shardfit
