#include "weights/zip.h"

#include <fmt/core.h>

#include <algorithm>

#include "weights/byte_reader.h"

namespace shardfit {
namespace {

constexpr std::string_view kMemberMark = "PK\3\4";
constexpr std::string_view kListingMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kLocator64Mark = "PK\6\7";
constexpr std::string_view kEnd64Mark = "PK\6\6";
constexpr uint64_t kMemberHeaderSize = 30;
constexpr uint64_t kEndSize = 22;
constexpr uint64_t kLocator64Size = 20;
constexpr uint64_t kEnd64Size = 56;
constexpr uint64_t kLongestComment = 0xFFFF;
constexpr uint64_t kSeeZip64 = 0xFFFF'FFFF;  // In a 32-bit field.

class ZipReader {
 public:
  explicit ZipReader(const File& file) : file_(file), size_(file.size().count) {}

  std::map<std::string, ZipMember> members() const {
    const std::string directory = read_directory();
    ByteReader listings(directory, file_.path());
    std::map<std::string, ZipMember> found;
    while (!listings.rest().empty()) {
      if (!found.insert(read_listing(listings)).second) damaged(file_.path(), "a name occurs twice in it");
    }
    return found;
  }

 private:
  void require_inside(uint64_t offset, uint64_t count) const {
    if (offset > size_ || count > size_ - offset) damaged(file_.path(), "its zip directory points beyond its end");
  }

  std::string read(uint64_t offset, uint64_t count) const {
    require_inside(offset, count);
    std::string bytes(count, '\0');
    file_.read_at({static_cast<int64_t>(offset)}, bytes.data(), {std::ssize(bytes)});
    return bytes;
  }

  void expect(ByteReader& reader, std::string_view mark) const {
    if (reader.take(mark.size()) != mark) damaged(file_.path(), "its zip directory is malformed");
  }

  std::string read_directory() const {
    const uint64_t tail_size = std::min(size_, kLocator64Size + kEndSize + kLongestComment);
    const std::string tail = read(size_ - tail_size, tail_size);
    const std::size_t end = tail_size < kEndSize ? std::string::npos : tail.rfind(kEndMark, tail_size - kEndSize);
    if (end == std::string::npos) damaged(file_.path(), "it is truncated, and lacks the end of its zip directory");

    // Both kinds of end record close with the directory's size and offset.
    const bool zip64 = end >= kLocator64Size && tail.compare(end - kLocator64Size, 4, kLocator64Mark) == 0;
    const std::string record =
        zip64 ? read(ByteReader(std::string_view(tail).substr(end - 12), file_.path()).number(8), kEnd64Size)
              : tail.substr(end);
    ByteReader reader(record, file_.path());
    expect(reader, zip64 ? kEnd64Mark : kEndMark);
    reader.take(zip64 ? 36 : 8);
    const uint64_t size = reader.number(zip64 ? 8 : 4);
    const uint64_t offset = reader.number(zip64 ? 8 : 4);
    if (size > static_cast<uint64_t>(kMaxZipDirectory.count)) {
      damaged(file_.path(), fmt::format("its zip directory claims {} bytes, and the limit is {}", size,
                                        format_bytes(kMaxZipDirectory)));
    }
    return read(offset, size);
  }

  std::pair<std::string, ZipMember> read_listing(ByteReader& reader) const {
    expect(reader, kListingMark);
    reader.take(6);  // Versions and flags.
    const bool compressed = reader.number(2) != 0;
    reader.take(8);  // Time and checksum.
    uint64_t size = reader.number(4);
    uint64_t full_size = reader.number(4);
    const uint64_t name_size = reader.number(2);
    const uint64_t extras_size = reader.number(2);
    const uint64_t comment_size = reader.number(2);
    reader.take(8);  // Disk and attributes.
    uint64_t header = reader.number(4);
    const std::string_view name = reader.take(name_size);
    for (ByteReader extras(reader.take(extras_size), file_.path()); !extras.rest().empty();) {
      const bool is_zip64 = extras.number(2) == 1;
      ByteReader extra(extras.take(extras.number(2)), file_.path());
      for (uint64_t* field : {&full_size, &size, &header}) {
        if (is_zip64 && *field == kSeeZip64) *field = extra.number(8);
      }
    }
    reader.take(comment_size);
    const uint64_t content = content_after(header);
    require_inside(content, size);
    return {std::string(name), {{static_cast<int64_t>(content)}, {static_cast<int64_t>(size)}, compressed}};
  }

  // A member's own header has padding that its listing does not show.
  uint64_t content_after(uint64_t header) const {
    const std::string bytes = read(header, kMemberHeaderSize);
    ByteReader reader(bytes, file_.path());
    expect(reader, kMemberMark);
    reader.take(22);
    const uint64_t name_size = reader.number(2);
    return header + kMemberHeaderSize + name_size + reader.number(2);
  }

  const File& file_;
  uint64_t size_;
};

}  // namespace

std::map<std::string, ZipMember> read_zip_directory(const File& file) { return ZipReader(file).members(); }

}  // namespace shardfit
