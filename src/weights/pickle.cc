#include "weights/pickle.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "weights/byte_reader.h"

namespace shardfit {
namespace {

using Kind = PickleValue::Kind;
using Values = std::vector<PickleValue*>;

constexpr std::string_view kOrderedDict = "collections.OrderedDict";

// Python's own names for the opcodes of protocols 2 to 5.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8A,
  kShortBinUnicode = 0x8C,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Machine {
 public:
  Machine(std::string_view bytes, const Path& file, const std::function<bool(std::string_view)>& allowed,
          std::deque<PickleValue>& values)
      : in_(bytes, file), file_(file), allowed_(allowed), values_(values) {}

  const PickleValue* run() {
    for (uint64_t opcode = 0; (opcode = in_.number(1)) != kStop;) {
      step(opcode);
      require(std::max({values_.size(), stack_.size(), marks_.size(), memo_.size()}) <= kMaxPickleValues,
              "its pickle holds too many values");
    }
    return pop();
  }

 private:
  void step(uint64_t opcode) {
    switch (opcode) {
      case kProto:
      case kFrame:
        in_.take(opcode == kProto ? 1 : 8);
        return;
      case kMark:
        return marks_.push_back(stack_.size());
      case kBinFloat:
        in_.take(8);
        [[fallthrough]];
      case kNone:
      case kNewTrue:
      case kNewFalse:
        return push({});
      case kBinInt1:
      case kBinInt2:
        return push({.kind = Kind::kInteger, .number = static_cast<int64_t>(in_.number(opcode == kBinInt1 ? 1 : 2))});
      case kBinInt:
        return push_signed(4);
      case kLong1:
        return push_signed(in_.number(1));
      case kBinUnicode:
      case kShortBinUnicode:
        return push({.kind = Kind::kText, .text = text(in_.number(opcode == kBinUnicode ? 4 : 1))});
      case kEmptyTuple:
      case kEmptyList:
        return push({.kind = Kind::kSequence});
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push({.kind = Kind::kSequence, .items = pop_last(opcode - kTuple1 + 1)});
      case kTuple:
        return push({.kind = Kind::kSequence, .items = pop_marked()});
      case kEmptyDict:
        return push({.kind = Kind::kDictionary});
      case kAppend:
        return extend(Kind::kSequence, pop_last(1));
      case kAppends:
        return extend(Kind::kSequence, pop_marked());
      case kSetItem:
        return extend(Kind::kDictionary, pop_last(2));
      case kSetItems:
        return extend(Kind::kDictionary, pop_marked());
      case kBinPut:
      case kLongBinPut:
        return remember(in_.number(opcode == kBinPut ? 1 : 4));
      case kMemoize:
        return remember(memo_.size());
      case kBinGet:
      case kLongBinGet:
        return recall(in_.number(opcode == kBinGet ? 1 : 4));
      case kGlobal: {
        const std::string module = line();
        return push_global(module, line());
      }
      case kStackGlobal: {
        const Values names = pop_last(2);
        return push_global(names[0]->text, names[1]->text);
      }
      case kReduce:
        return push_call(pop_last(2));
      case kBuild:  // It attaches a state_dict's _metadata, which holds no weights.
        pop();
        return;
      case kBinPersId:
        return push({.kind = Kind::kPersistent, .items = pop_last(1)});
      default:
        damaged(file_, fmt::format("its pickle has opcode {:#04x}, which no dictionary of tensors needs", opcode));
    }
  }

  void require(bool condition, std::string_view cause = "its pickle is malformed") const {
    if (!condition) damaged(file_, cause);
  }

  std::string text(uint64_t size) {
    require(size <= kMaxPickleText, "its pickle holds an overlong name");
    return std::string(in_.take(size));
  }

  std::string line() {
    std::string content = text(in_.rest().find('\n'));
    in_.take(1);
    return content;
  }

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

  void push_signed(uint64_t width) {
    require(width <= 8, "its pickle holds an overlong number");
    const uint64_t spare = 64 - 8 * width;
    push(
        {.kind = Kind::kInteger, .number = width == 0 ? 0 : static_cast<int64_t>(in_.number(width) << spare) >> spare});
  }

  void push_global(const std::string& module, const std::string& name) {
    const std::string full = module + "." + name;
    if (full != kOrderedDict && !allowed_(full)) {
      throw UserError(fmt::format(
          "{}: the file refers to {}, which no dictionary of plain tensors needs. Nothing of it was run. Get "
          "the model as safetensors, or from another source.",
          file_.string(), in_quotes(full)));
    }
    push({.kind = Kind::kGlobal, .text = full});
  }

  void push_call(const Values& parts) {
    const PickleValue& callee = *parts[0];
    require(callee.kind == Kind::kGlobal && parts[1]->kind == Kind::kSequence);
    if (callee.text != kOrderedDict) return push({.kind = Kind::kCall, .text = callee.text, .items = {parts[1]}});
    require(parts[1]->items.empty());
    push({.kind = Kind::kDictionary});
  }

  // What lies below the last mark is out of reach.
  Values pop_last(std::size_t count) {
    require(stack_.size() >= (marks_.empty() ? 0 : marks_.back()) + count);
    Values taken(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return taken;
  }

  PickleValue* pop() { return pop_last(1).front(); }

  Values pop_marked() {
    require(!marks_.empty());
    Values taken = pop_last(stack_.size() - marks_.back());
    marks_.pop_back();
    return taken;
  }

  PickleValue& top() {
    require(!stack_.empty());
    return *stack_.back();
  }

  void extend(Kind kind, const Values& items) {
    PickleValue& container = top();
    require(container.kind == kind && (kind != Kind::kDictionary || items.size() % 2 == 0));
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  void remember(uint64_t key) { memo_[key] = &top(); }

  void recall(uint64_t key) {
    require(memo_.contains(key));
    stack_.push_back(memo_[key]);
  }

  ByteReader in_;
  const Path& file_;
  const std::function<bool(std::string_view)>& allowed_;
  std::deque<PickleValue>& values_;
  Values stack_;
  std::vector<std::size_t> marks_;  // Heights of the stack; none exceeds its size.
  std::map<uint64_t, PickleValue*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view bytes, const Path& file, const std::function<bool(std::string_view)>& allowed)
    : root_(Machine(bytes, file, allowed, values_).run()) {}

}  // namespace shardfit
