#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/engine.hpp"

namespace bitlathe::queue {

// One recorded call. It touches nothing that can change but its arrays.
struct Dispatch {
  std::string name;
  double seconds = 0;       // an estimate
  bool needs_host = false;  // it moves weights or reads a result, so it cannot be captured
  std::function<Work(std::span<const ArrayView> arrays)> prepare = {};  // once for each place of its arrays
  std::vector<ArrayView> arrays = {};                                   // with their strides filled in
  std::vector<bool> written = {};

  void add(const ArrayView& array, bool is_written) {
    arrays.push_back(array);
    written.push_back(is_written);
  }
};

// The addresses that an array spans, from its first to one past its last.
using Range = std::pair<std::uintptr_t, std::uintptr_t>;
Range range_of(const ArrayView& array);

// For each dispatch, the earlier ones that write what it uses or read what it writes, in order. Those that such a one
// has followed for the same bytes are left out.
std::vector<std::vector<int>> dependencies(std::span<const Dispatch> dispatches);

// All that some dispatches read and write.
class Footprint {
 public:
  void add(const Dispatch& dispatch);

  [[nodiscard]] bool writes(const ArrayView& array) const;
  [[nodiscard]] bool conflicts_with(const Footprint& other) const;

 private:
  std::map<std::uintptr_t, std::uintptr_t> used_;  // ranges that lie apart, from their first addresses to their ends
  std::map<std::uintptr_t, std::uintptr_t> written_;
};

}  // namespace bitlathe::queue
