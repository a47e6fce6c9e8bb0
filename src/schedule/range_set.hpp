// Entries on byte ranges of one storage, found by the ranges that they overlap.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "core/layout.hpp"

namespace troupe::detail {

/// An entry has a member `range`, which is not empty. Ranges may overlap. A few entries are a plain
/// list, in the order in which they came. Many get an index, and then have no order.
template <class Entry>
class RangeSet {
 public:
  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }

  void insert(Entry entry) {
    ++size_;
    if (indexed_.empty() && few_.size() < most_without_index)
      return few_.push_back(std::move(entry));
    for (Entry& each : few_) add_to_index(std::move(each));
    few_.clear();
    add_to_index(std::move(entry));
  }

  /// Calls `test` with the entries that overlap `range`, until it returns true.
  template <class Test>
  bool any_of(Range range, const Test& test) const {
    for (const Entry& entry : few_) {
      if (entry.range.overlaps(range) && test(entry)) return true;
    }
    for (const auto& [longest, entries] : indexed_) {
      for (auto [at, end] = near(entries, longest, range); at != end; ++at) {
        if (at->second.range.overlaps(range) && test(at->second)) return true;
      }
    }
    return false;
  }
  template <class Visit>
  void for_each(Range range, const Visit& visit) const {
    any_of(range, [&](const Entry& entry) {
      visit(entry);
      return false;
    });
  }

  /// Erases those that overlap `range`, and that `test` accepts.
  template <class Test>
  void erase_if(Range range, const Test& test) {
    const auto goes = [&](const Entry& entry) {
      return entry.range.overlaps(range) && test(entry);
    };
    size_ -= std::erase_if(few_, goes);
    for (auto level = indexed_.begin(); level != indexed_.end();) {
      auto& [longest, entries] = *level;
      for (auto [at, end] = near(entries, longest, range); at != end;) {
        const bool erased = goes(at->second);
        at = erased ? entries.erase(at) : std::next(at);
        size_ -= erased ? 1 : 0;
      }
      level = entries.empty() ? indexed_.erase(level) : std::next(level);
    }
  }

  /// Takes `range` out of the entries that `test` accepts. What lies outside it stays.
  template <class Test>
  void cut(Range range, const Test& test) {
    std::vector<Entry> rests;
    erase_if(range, [&](const Entry& entry) {
      if (!test(entry)) return false;
      if (entry.range.begin < range.begin) rests.emplace_back(entry).range.end = range.begin;
      if (range.end < entry.range.end) rests.emplace_back(entry).range.begin = range.end;
      return true;
    });
    for (Entry& rest : rests) insert(std::move(rest));
  }

  /// Erases entries that no longer matter. With many, it looks only now and then, so that the cost
  /// is in proportion to the calls.
  template <class Test>
  void sweep(const Test& is_stale) {
    if (!indexed_.empty() && ++sweeps_put_off_ < size_) return;
    sweeps_put_off_ = 0;
    erase_if(everything, is_stale);
  }

  static constexpr Range everything{0, SIZE_MAX};

 private:
  static constexpr std::size_t most_without_index = 16;

  void add_to_index(Entry entry) {
    const Range range = entry.range;
    indexed_[std::bit_ceil(range.end - range.begin)].emplace(range.begin, std::move(entry));
  }

  template <class Entries>
  static auto near(Entries& entries, std::size_t longest, Range range) {
    const auto first = entries.lower_bound(range.begin - std::min(range.begin, longest - 1));
    return std::pair(first, range.empty() ? first : entries.lower_bound(range.end));
  }

  std::size_t size_ = 0;
  std::size_t sweeps_put_off_ = 0;
  std::vector<Entry> few_;
  /// By their length, rounded up to a power of two, and then by their beginning.
  std::map<std::size_t, std::multimap<std::size_t, Entry>> indexed_;
};

}  // namespace troupe::detail
