// Gloo's send and receive. Its own all-gather and reduce-scatter allocate a temporary of the full size, and take three
// times as long.
#pragma once

#include <memory>
#include <optional>

#include "comm/rendezvous.h"

namespace c10d {
class ProcessGroupGloo;
}

namespace shardfit {

class GlooLinks {
 public:
  struct Message {
    int rank;  // The other one.
    Tensor tensor;
  };

  explicit GlooLinks(const Rendezvous& rendezvous);  // A collective.
  ~GlooLinks();

  // Sends and receives at the same time, and returns when both are done. Throws LostTouch.
  void swap(const std::optional<Message>& outgoing, const std::optional<Message>& incoming);

 private:
  std::unique_ptr<c10d::ProcessGroupGloo> group_;
};

}  // namespace shardfit
