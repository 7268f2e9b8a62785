#include "dataset/token_file.h"

#include <array>

#include "base/error.h"
#include "rows/image_source.h"
#include "templates/tools.h"

namespace shardfit {
namespace {

constexpr int64_t kAlignment = 8;

struct Trailer {
  Bytes tables;  // Where they start.
  Digest key;
  RowTally tally;
  std::array<char, 32> day{};
  std::uint64_t stamps = 0;  // Of the images that were left out.
};
// After the trailer comes the digest of all that precedes it.
constexpr Bytes kEndSize{sizeof(Trailer) + sizeof(Digest)};

void align(Spool& file) {
  while (file.size().count % kAlignment != 0) file.append_one('\0');
}

// A list is its length, then its items.
template <class List>
void write_list(Spool& file, const List& items) {
  file.append_one<int64_t>(std::ssize(items));
  file.append(std::span(items.data(), items.size()));
  align(file);
}

void write_texts(Spool& file, const std::vector<std::string>& texts) {
  file.append_one<int64_t>(std::ssize(texts));
  for (const std::string& text : texts) write_list(file, text);
}

class ListReader {
 public:
  explicit ListReader(std::span<const char> bytes) : rest_(bytes) {}

  template <class T>
  std::span<const T> view() {
    return take<T>(take<int64_t>(1).front());
  }

  template <class List>
  void copy_to(List& list) {
    const auto items = view<typename List::value_type>();
    list.assign(items.begin(), items.end());
  }

  std::vector<std::string> texts() {
    std::vector<std::string> all(take<int64_t>(1).front());
    for (std::string& text : all) copy_to(text);
    return all;
  }

 private:
  template <class T>
  std::span<const T> take(std::size_t count) {
    SHARDFIT_ASSERT(count <= rest_.size() / sizeof(T));
    const std::span items(reinterpret_cast<const T*>(rest_.data()), count);
    rest_ = rest_.subspan(round_up(items.size_bytes(), kAlignment));
    return items;
  }

  std::span<const char> rest_;
};

std::uint64_t sum_of_stamps(const std::vector<std::string>& images) {
  std::uint64_t sum = 0;
  for (const std::string& image : images) sum += static_cast<std::uint64_t>(image_stamp(image));
  return sum;
}

Trailer read_trailer(const File& file) {
  Trailer trailer;
  file.read_at(file.size() - kEndSize, &trailer, {sizeof trailer});
  return trailer;
}

}  // namespace

void write_tables(Spool& file, std::span<const RowPlace> places, const TokenTables& tables, const Digest& key) {
  align(file);
  Trailer trailer{
      .tables = file.size(), .key = key, .tally = tables.tally, .stamps = sum_of_stamps(tables.images_left_out)};
  tables.day.copy(trailer.day.data(), trailer.day.size() - 1);
  for (const auto* texts : {&tables.images_left_out, &tables.origins, &tables.notes, &tables.warnings}) {
    write_texts(file, *texts);
  }
  for (const RowTable* table : {&tables.train, &tables.evaluation}) {
    file.append_one<int64_t>(std::ssize(table->rows));
    for (const int64_t row : table->rows) file.append_one(places[row]);
    write_list(file, table->examples.starts);
    write_list(file, table->examples.rows);
    write_list(file, table->examples.scores);
  }
  file.append_one(trailer);
  file.append_one(digest_of(file.flushed(), file.size()));
  file.flushed();
}

bool is_sound_token_file(const File& file, const Digest& key) {
  if (file.size() < kEndSize) return false;
  const Bytes covered = file.size() - Bytes{sizeof(Digest)};
  Digest checksum;
  file.read_at(covered, &checksum, {sizeof checksum});
  const Trailer trailer = read_trailer(file);
  if (trailer.key != key || digest_of(file, covered) != checksum) return false;
  const Mapping content(file, file.size());
  return (trailer.day[0] == 0 || trailer.day.data() == today()) &&
         trailer.stamps == sum_of_stamps(ListReader(content.as<char>().subspan(trailer.tables.count)).texts());
}

Dataset map_token_file(const File& file) {
  const auto mapped = std::make_shared<TokenFile>();
  mapped->content = Mapping(file, file.size());
  const Trailer trailer = read_trailer(file);
  ListReader lists(mapped->content.as<char>().subspan(trailer.tables.count));
  Dataset dataset{.tally = trailer.tally};
  lists.texts();  // The images that were left out.
  mapped->origins = lists.texts();
  dataset.notes = lists.texts();
  dataset.warnings = lists.texts();
  const auto read_table = [&](TokenRows& rows, Examples& examples) {
    const auto places = lists.view<RowPlace>();
    rows = TokenRows(mapped, places.data(), std::ssize(places));
    lists.copy_to(examples.starts);
    lists.copy_to(examples.rows);
    lists.copy_to(examples.scores);
  };
  read_table(dataset.train, dataset.train_examples);
  read_table(dataset.evaluation, dataset.evaluation_examples);
  return dataset;
}

}  // namespace shardfit
