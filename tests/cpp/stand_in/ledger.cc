#include "stand_in/ledger.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>

#include "stand_in/card.h"

namespace stand_in {
namespace {

template <class Value>
using ByName = std::map<std::string, Value, std::less<>>;

struct Ledger {
  std::mutex mutex;
  ByName<ByName<int64_t>> counts;
};

Ledger& ledger() { return lasting<Ledger>(); }

template <class Value>
Value& entry(ByName<Value>& map, std::string_view name) {
  const auto found = map.find(name);
  return found != map.end() ? found->second : map[std::string(name)];
}

// No name here has a character that JSON would escape.
std::string member(std::string_view name, const std::string& value) { return '"' + std::string(name) + "\":" + value; }
std::string text(std::string_view value) { return '"' + std::string(value) + '"'; }

void write_line(std::string_view wait) {
  std::array<char, 16> thread{};
  pthread_getname_np(pthread_self(), thread.data(), thread.size());
  std::string line = '{' + member("card", std::to_string(card_in_use())) + ',' + member("wait", text(wait)) + ',' +
                     member("thread", text(gettid() == getpid() ? "main" : thread.data())) + ',' +
                     member("peak", std::to_string(peak_bytes()));
  const std::lock_guard lock(ledger().mutex);
  for (const auto& [group, counts] : ledger().counts) {
    std::string members;
    for (const auto& [name, amount] : counts) {
      members += (members.empty() ? "" : ",") + member(name, std::to_string(amount));
    }
    line += ',' + member(group, '{' + members + '}');
  }
  ledger().counts.clear();
  std::ofstream(settings().folder / (std::to_string(getpid()) + ".jsonl"), std::ios::app) << line << "}\n";
}

[[gnu::destructor]] void write_last_line() {
  if (card_in_use() >= 0) write_line("");
}

}  // namespace

void count(std::string_view group, std::string_view name, int64_t amount) {
  const std::lock_guard lock(ledger().mutex);
  entry(entry(ledger().counts, group), name) += amount;
}

void note_wait(std::string_view function) { write_line(function); }

void fail(const std::string& fault) {
  std::fprintf(stderr, "stand-in: %s\n", fault.c_str());
  std::_Exit(kFaultStatus);
}

}  // namespace stand_in
