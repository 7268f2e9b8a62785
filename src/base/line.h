// A TCP connection that carries short texts, and never blocks.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

// A socket that listens on loopback, or on all addresses. Throws RunError.
struct Listener {
  explicit Listener(bool loopback_only, int wanted_port = 0);  // 0: a port of the system's choice.

  File socket;
  int port = 0;
};

class Line {
 public:
  static constexpr std::size_t kLongestText = 32768;

  static Line connect(const std::string& host, int port);  // Blocks. Throws RunError.
  static std::optional<Line> accept(const Listener& listener);

  int descriptor() const { return socket_.descriptor(); }

  // Cuts the text to kLongestText, or at a null. What the system cannot take now goes with the next one. An error
  // shows in receive().
  void send(std::string_view text);

  // The texts that have arrived whole.
  std::vector<std::string> receive();
  bool closed() const { return closed_; }  // By the other side, or because it sent what is no such text.

 private:
  explicit Line(File socket);

  File socket_;
  std::string unsent_;
  std::string partial_;
  bool closed_ = false;
};

}  // namespace shardfit
