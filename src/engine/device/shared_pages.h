// RAM that several processes of one host map. It is a file without a name, so it goes with the last of them, and the
// size of /dev/shm does not limit it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/files.h"
#include "device/tiered_array.h"

namespace shardfit {

class SharedPages {
 public:
  // These are empty where the system refuses.
  static std::optional<File> create_file(Bytes size);
  static std::unique_ptr<SharedPages> map(File file, Bytes size);

  // On small pages every process needs page tables for all that it maps: 1/512 of the size, which no plan counts.
  static bool can_be_huge();

  SharedPages(const SharedPages&) = delete;
  SharedPages& operator=(const SharedPages&) = delete;
  ~SharedPages();

  const Tensor& bytes() const { return bytes_; }

  // Backs this process's ranges of bytes with real memory, near its cores. Throws DoesNotFit.
  void take(const std::vector<Range>& own);

  // Maps what the others have taken, so that no step pays for the page faults.
  void visit();

  // What this process has mapped and others have taken. The system counts it as resident in each of them.
  static Bytes visited();

 private:
  SharedPages(File file, Tensor bytes) : file_(std::move(file)), bytes_(std::move(bytes)) {}

  int make_huge(int64_t first_byte) const;  // Returns 0, or the error's number.

  File file_;
  Tensor bytes_;
  int64_t taken_ = 0;    // Bytes.
  int64_t visited_ = 0;  // Bytes.
};

}  // namespace shardfit
