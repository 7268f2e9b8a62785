// Copies between tiers, through a ring of pinned staging slots. No call blocks: each queues work and returns its event.
//
// Invariant: a slot is refilled only after the event passed to give_back() has fired. Ranges that reach the disk start
// and end on 4096-byte blocks. Arrays outlive the work queued on them.
#pragma once

#include <vector>

#include "device/stream.h"
#include "device/tiered_array.h"

namespace shardfit {

class Mover {
 public:
  enum class Access { kRead, kWrite, kReadWrite };

  // Host memory on loan: a staging slot, or the array's own elements if the host holds them all.
  struct Loan : Lease {
    int slot = -1;
    const TieredArray* written = nullptr;  // Where give_back() copies a slot to.
    Range range;
  };

  // `staging` is flat host bytes, to be cut into `slots`.
  Mover(Streams& streams, const Tensor& staging, int64_t slots);

  int64_t loan_elements() const { return loan_elements_; }  // The most that one loan holds, of any type.

  Loan scratch(at::ScalarType type, int64_t elements);
  Loan borrow(const TieredArray& array, Range range, Access access, const Event& after);
  Event give_back(const Loan& loan, const Event& done);  // Fires when what was written is back in its array.

  // Plain copies of one type.
  Event upload(const Tensor& device, const Tensor& host, const Event& after);
  Event download(const Tensor& host, const Tensor& device, const Event& after);

  // Into device memory, cast to its type. Offloaded elements are cast on the host, so that fewer bytes cross the link.
  Event fetch(const Tensor& device, const TieredArray& array, Range range, const Event& after);

  // From device memory of the array's type.
  Event store(const TieredArray& array, Range range, const Tensor& device, const Event& after);

 private:
  struct Slot {
    Tensor bytes;
    Event free;
    bool lent = false;
  };

  Event copy_on_device(const Tensor& to, const Tensor& from, const Event& after);
  Event fill(const Loan& loan, const TieredArray& array, const Event& after);
  Event drain(const Loan& loan, const TieredArray& array, const Event& after);

  Streams& streams_;
  std::vector<Slot> slots_;
  int next_slot_ = 0;
  int64_t loan_elements_;
};

}  // namespace shardfit
