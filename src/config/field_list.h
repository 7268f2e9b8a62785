// Collects named values from the members of structs, and knows whether any member was left out.
#pragma once

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <typeinfo>

#include "base/json.h"

namespace shardfit::config {

struct AnyMember {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor): never called.
};

// Of an aggregate: the most initialisers that it takes.
template <class Struct, class... Members>
constexpr std::ptrdiff_t member_count() {
  if constexpr (requires { Struct{Members{}..., AnyMember{}}; }) {
    return member_count<Struct, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

class FieldList {
 public:
  explicit FieldList(unsigned wanted) : wanted_(wanted) {}

  // The member's value; null if it is empty, or does not apply.
  template <class T>
  void add(unsigned bearings, const char* name, const T& member, bool applies = true) {
    add_as(bearings, name, applies ? value_of(member) : Json(), member);
  }

  // True, or else null.
  void add_flag(unsigned bearings, const char* name, const bool& member, bool applies = true) {
    add(bearings, name, member, applies && member);
  }

  template <class Enum, std::size_t kCount>
  void add_choice(unsigned bearings, const char* name, const Enum& member, const std::array<const char*, kCount>& words,
                  bool applies = true) {
    add_as(bearings, name, applies ? Json(words.at(static_cast<std::size_t>(member))) : Json(), member);
  }

  // A value that is made from those members.
  template <class... Members>
  void add_as(unsigned bearings, const char* name, Json value, const Members&... members) {
    pass_over(members...);
    if ((bearings & wanted_) != 0) values_[name] = std::move(value);
  }

  template <class... Members>
  void pass_over(const Members&... members) {
    (listed_.insert(&members), ...);
  }

  // Throws std::logic_error unless every member has been added or passed over. The struct then counts as one member of
  // the struct around it.
  template <class Struct>
  void close(const Struct& whole) {
    const auto first = listed_.lower_bound(&whole);
    const auto last = listed_.lower_bound(&whole + 1);
    if (std::distance(first, last) != member_count<Struct>()) {
      throw std::logic_error(std::string("config/job_fields.cc lacks a member of ") + typeid(Struct).name());
    }
    listed_.erase(first, last);
    listed_.insert(&whole);
  }

  Json take() { return std::move(values_); }

 private:
  template <class T>
  static Json value_of(const T& member) {
    if constexpr (requires { member.has_value(); }) {
      return member ? Json(*member) : Json();
    } else if constexpr (requires { member.empty(); }) {
      return member.empty() ? Json() : Json(member);
    } else {
      return member;
    }
  }

  unsigned wanted_;
  Json values_ = Json::object();
  std::set<const void*> listed_;
};

}  // namespace shardfit::config
