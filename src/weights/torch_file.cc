#include "weights/torch_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "weights/number_types.h"
#include "weights/pickle.h"
#include "weights/zip.h"

namespace shardfit {
namespace {

using Kind = PickleValue::Kind;

constexpr std::string_view kTensorCall = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kOldFormatMark = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";  // A pickled number.
constexpr std::size_t kMaxDimensions = 16;

const NumberType* storage_type(std::string_view name) { return find_number_type(&NumberType::storage, name); }

// The second also carries a parameter's attributes, such as those that transformers sets on loading.
bool wraps_a_tensor(std::string_view global) {
  return global == "torch._utils._rebuild_parameter" || global == "torch._utils._rebuild_parameter_with_state";
}

bool is_allowed(std::string_view global) {
  return global == kTensorCall || wraps_a_tensor(global) || storage_type(global) != nullptr;
}

class Archive {
 public:
  explicit Archive(const File& file) : file_(file), members_(read_zip_directory(file)) {
    // All members lie in one folder, of any name.
    if (!members_.empty()) folder_ = members_.begin()->first.substr(0, members_.begin()->first.find('/') + 1);
  }

  const Path& path() const { return file_.path(); }
  bool has(const std::string& name) const { return members_.contains(folder_ + name); }

  const ZipMember& member(const std::string& name) const {
    if (!has(name)) damaged(path(), "it lacks its member " + in_quotes(name));
    const ZipMember& found = members_.at(folder_ + name);
    if (found.compressed) {
      throw UserError(fmt::format("{}: the file has been compressed. {}", path().string(), how_to_save_again()));
    }
    return found;
  }

  std::string read(const std::string& name, Bytes limit) const {
    const ZipMember& found = member(name);
    if (found.size > limit) {
      damaged(path(),
              fmt::format("its {} has {}, and the limit is {}", name, format_bytes(found.size), format_bytes(limit)));
    }
    std::string bytes(found.size.count, '\0');
    file_.read_at(found.offset, bytes.data(), found.size);
    return bytes;
  }

 private:
  const File& file_;
  std::map<std::string, ZipMember> members_;
  std::string folder_;
};

// Reads _rebuild_tensor_v2(("storage", type, key, device, elements), offset, shape, strides, ...).
class TensorReader {
 public:
  TensorReader(const Archive& archive, const std::string& name) : archive_(archive), name_(name) {}

  TensorEntry read(const PickleValue& value) const {
    const PickleValue& call =
        wraps_a_tensor(value.text) ? item(item(value, 0, Kind::kSequence), 0, Kind::kCall) : value;
    require(call.text == kTensorCall);
    const PickleValue& arguments = item(call, 0, Kind::kSequence);
    const PickleValue& storage = item(item(arguments, 0, Kind::kPersistent), 0, Kind::kSequence);
    const NumberType* type = storage_type(item(storage, 1, Kind::kGlobal).text);
    require(type != nullptr);
    const ZipMember& member = archive_.member("data/" + item(storage, 2, Kind::kText).text);
    const int64_t first = count(arguments, 1);
    const std::vector<int64_t> shape = counts(arguments, 2);
    const std::vector<int64_t> strides = counts(arguments, 3);
    require(shape.size() == strides.size());

    int64_t elements = 1;
    int64_t last = first;
    bool row_major = true;
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      row_major = row_major && (shape[axis] == 1 || strides[axis] == elements);
      last = sum(last, product(std::max<int64_t>(shape[axis] - 1, 0), strides[axis]));
      elements = product(elements, shape[axis]);
    }
    if (elements > 0 && last >= member.size.count / type->width) {
      damaged(archive_.path(), fmt::format("tensor {} reaches beyond its storage", in_quotes(name_)));
    }
    return {.type_name = std::string(type->storage),
            .dtype = type->dtype,
            .shape = shape,
            .offset = {sum(member.offset.count, product(first, type->width))},
            .size = {product(elements, type->width)},
            .row_major = row_major};
  }

 private:
  void require(bool condition) const {
    if (!condition) damaged(archive_.path(), fmt::format("tensor {} lacks a valid storage or shape", in_quotes(name_)));
  }

  const PickleValue& item(const PickleValue& parent, std::size_t index, Kind kind) const {
    require(index < parent.items.size() && parent.items[index]->kind == kind);
    return *parent.items[index];
  }

  int64_t count(const PickleValue& parent, std::size_t index) const {
    const int64_t number = item(parent, index, Kind::kInteger).number;
    require(number >= 0);
    return number;
  }

  std::vector<int64_t> counts(const PickleValue& parent, std::size_t index) const {
    const PickleValue& list = item(parent, index, Kind::kSequence);
    require(list.items.size() <= kMaxDimensions);
    std::vector<int64_t> numbers(list.items.size());
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = count(list, i);
    return numbers;
  }

  int64_t sum(int64_t a, int64_t b) const {
    require(!__builtin_add_overflow(a, b, &a));
    return a;
  }

  int64_t product(int64_t a, int64_t b) const {
    require(!__builtin_mul_overflow(a, b, &a));
    return a;
  }

  const Archive& archive_;
  const std::string& name_;
};

void require_zip(const File& file) {
  const std::string start = read_signature(file);
  if (start.starts_with("PK")) return;
  if (start.find(kOldFormatMark) != std::string::npos) {
    throw UserError(fmt::format("{}: the file is in the format of PyTorch before 1.6. {}", file.path().string(),
                                how_to_save_again()));
  }
  throw UserError(fmt::format("{}: this is not a file of PyTorch weights. {}", file.path().string(), kDownloadAgain));
}

[[noreturn]] void not_weights(const Path& path, std::string_view cause) {
  throw UserError(fmt::format("{}: this is not a dictionary of tensors: {}. Save the model's state_dict() alone.",
                              path.string(), cause));
}

}  // namespace

TensorEntries read_torch_file(const Path& path) {
  const File file = File::open_for_reading(path);
  require_zip(file);
  const Archive archive(file);
  if (archive.has("byteorder") && archive.read("byteorder", {16}) != "little") {
    throw UserError(fmt::format("{}: its numbers are big-endian. {}", path.string(), how_to_save_again()));
  }
  const Pickle pickle(archive.read("data.pkl", kMaxPickle), path, is_allowed);
  const PickleValue& root = pickle.root();
  if (root.kind != Kind::kDictionary) not_weights(path, "it holds another kind of object");

  TensorEntries entries;
  for (std::size_t i = 0; i < root.items.size(); i += 2) {
    const PickleValue& key = *root.items[i];
    const PickleValue& value = *root.items[i + 1];
    if (key.kind != Kind::kText) not_weights(path, "one of its keys is no name");
    if (value.kind != Kind::kCall) not_weights(path, in_quotes(key.text) + " is no tensor");
    if (!entries.emplace(key.text, TensorReader(archive, key.text).read(value)).second) {
      damaged(path, "a name occurs twice in it");
    }
  }
  return entries;
}

std::string how_to_save_again() {
  return "Save it again, with FILE standing for its path:\n"
         "  python -c \"import sys, torch; old = torch.load(sys.argv[1], 'cpu', weights_only=True); "
         "torch.save({k: v.contiguous() for k, v in old.items()}, sys.argv[2])\" FILE NEW && mv NEW FILE";
}

}  // namespace shardfit
