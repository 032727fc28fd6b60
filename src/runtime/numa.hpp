// Keeps threads and host memory on the NUMA node of a card. `card` is its folder in sysfs. Where Linux knows of none,
// these do nothing.
#pragma once

#include <string>

namespace bitlathe {

// Narrows the calling thread's processors to those next to the card, if it may use any of them.
void run_near(const std::string& card);

// While one lives, the pages that its thread gets come from the card's node, if that has room. A policy that the user
// has set stays.
class MemoryNear {
 public:
  explicit MemoryNear(const std::string& card);
  MemoryNear(const MemoryNear&) = delete;
  MemoryNear& operator=(const MemoryNear&) = delete;
  ~MemoryNear();

 private:
  bool is_set_ = false;
};

}  // namespace bitlathe
