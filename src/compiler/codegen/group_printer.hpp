#pragma once

#include <set>
#include <string>

#include "compiler/codegen/c_printer.hpp"

namespace bitlathe::codegen {

// For a language in which a thread can neither stop the kernel nor leave while others wait for it at a barrier. After
// a failed assertion it notes the number in `failure`, stops using memory, and leaves its loops.
//
// The entry point must give the block's text `failure`, and `shared_bytes()` bytes at `shared`.
class GroupPrinter : public CPrinter {
 protected:
  GroupPrinter(const ir::Kernel& kernel, const Dialect& dialect);

  // As `special`, for the operations that use no memory, and for atomic ones.
  virtual std::string intrinsic(const ir::Op& op) = 0;
  // A function of a place, what is expected there and what is wanted, which returns what it found.
  virtual std::string compare_and_swap() = 0;

  std::string block();
  [[nodiscard]] std::int64_t shared_bytes() const;
  [[nodiscard]] bool is_for_a_warp(const ir::Op& op) const;

 private:
  std::string special(const ir::Op& op) final;
  std::string turn_start(const ir::Op& loop, std::string_view margin) final;
  std::string guarded(const ir::Op& op, const std::string& access);
  [[nodiscard]] bool meets_others(const ir::Op& loop) const;

  bool may_fail_ = false;
  bool stops_together_ = false;
  std::set<ir::Value> fixed_;  // variables, and the elements that constants name
  int assertion_count_ = 0;
};

}  // namespace bitlathe::codegen
