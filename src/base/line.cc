#include "base/line.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/error.h"

namespace shardfit {
namespace {

File stream_socket(int family) { return {socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0), "a socket"}; }

void set_option(const File& socket, int level, int option, int value) {
  setsockopt(socket.descriptor(), level, option, &value, sizeof(value));
}

// Fills in the port.
template <class Address>
bool listen_at(const File& socket, Address& address) {
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // The last run's connections linger for a minute.
  return bind(socket.descriptor(), generic, size) == 0 && listen(socket.descriptor(), SOMAXCONN) == 0 &&
         getsockname(socket.descriptor(), generic, &size) == 0;
}

}  // namespace

Listener::Listener(bool loopback_only, int wanted_port) : socket(stream_socket(AF_INET6)) {
  set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (sockaddr_in6 any{.sin6_family = AF_INET6, .sin6_port = htons(wanted_port)};
      !loopback_only && listen_at(socket, any)) {
    port = ntohs(any.sin6_port);
    return;
  }
  socket = stream_socket(AF_INET);
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_port = htons(wanted_port),
                      .sin_addr = {htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY)}};
  if (!listen_at(socket, address)) {
    const std::string reason = system_error_text();
    if (wanted_port == 0) throw RunError(fmt::format("cannot listen for the other ranks: {}.", reason));
    throw RunError(fmt::format("cannot listen on port {}: {}. Set MASTER_PORT to a free one.", wanted_port, reason));
  }
  port = ntohs(address.sin_port);
}

Line::Line(File socket) : socket_(std::move(socket)) { set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1); }

Line Line::connect(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::string reason = gai_strerror(status);
  for (const addrinfo* target = found; target != nullptr; target = target->ai_next) {
    File socket = stream_socket(target->ai_family);
    if (::connect(socket.descriptor(), target->ai_addr, target->ai_addrlen) == 0) return Line(std::move(socket));
    reason = system_error_text();
  }
  throw RunError(fmt::format(
      "cannot reach rank 0 at {}:{}: {}. MASTER_ADDR must be its host, and no firewall may stand between the nodes.",
      host, port, reason));
}

std::optional<Line> Line::accept(const Listener& listener) {
  fcntl(listener.socket.descriptor(), F_SETFL, O_NONBLOCK);
  const int descriptor = accept4(listener.socket.descriptor(), nullptr, nullptr, SOCK_CLOEXEC);
  return descriptor < 0 ? std::nullopt : std::optional(Line(File(descriptor, "a socket")));
}

void Line::send(std::string_view text) {
  unsent_.append(text.substr(0, std::min(text.find('\0'), kLongestText))).push_back('\0');
  const ssize_t sent = ::send(descriptor(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent_.erase(0, sent);
}

std::vector<std::string> Line::receive() {
  std::array<char, 4096> bytes{};
  const ssize_t size = recv(descriptor(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) closed_ = true;
  if (size > 0) partial_.append(bytes.data(), size);

  std::vector<std::string> texts;
  for (std::size_t end = partial_.find('\0'); end != std::string::npos; end = partial_.find('\0')) {
    texts.push_back(partial_.substr(0, end));
    partial_.erase(0, end + 1);
  }
  if (partial_.size() > kLongestText) closed_ = true;
  return texts;
}

}  // namespace shardfit
