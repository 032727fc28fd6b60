#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "bitlathe/array.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "compiler/ir/ir.hpp"

namespace bitlathe {

// What one of a kernel's parameters is given. A tensor gets nothing if it was left out when compiling, or
// to make it empty.
struct Argument {
  Argument() = default;
  Argument(std::int64_t number) : value(number) {}    // NOLINT(*-explicit-*): launches read best as plain lists
  Argument(double number) : value(number) {}          // NOLINT(*-explicit-*)
  Argument(ArrayView array, bool is_settled = false)  // NOLINT(*-explicit-*)
      : value(std::move(array)), settled(is_settled) {}
  Argument(std::optional<ArrayView> array, bool is_settled = false) : settled(is_settled) {  // NOLINT(*-explicit-*)
    if (array) value = std::move(*array);
  }

  // One whose every element the kernel sets, and none reads.
  static Argument output(ArrayView array) {
    Argument argument(std::move(array));
    argument.replaced = true;
    return argument;
  }

  [[nodiscard]] const ArrayView* array() const { return std::get_if<ArrayView>(&value); }  // null unless it is one

  std::variant<std::monostate, std::int64_t, double, ArrayView> value;  // an array has its strides filled in
  bool settled = false;                                                 // no queued work writes the array
  bool exclusive = false;                                               // nor reads what the kernel writes of it
  bool replaced = false;
};

// How much of a CUDA multiprocessor a block takes at least, if its kernel has no more blocks than there are of those.
// The two that are not `any` fit side by side.
enum class Occupancy : std::uint8_t { any, under_half, over_half };

class Executable;

// Arguments that a kernel has accepted, and the grid that follows from them.
struct BoundLaunch {
  const Executable* executable = nullptr;
  std::vector<Argument> arguments;
  std::vector<ir::Bits> values;  // of the parameters, in order; what follows them is the setup's
  std::array<std::int64_t, 3> grid = {};
  Occupancy occupancy = Occupancy::any;

  [[nodiscard]] const ArrayView& array(std::size_t parameter) const {
    return std::get<ArrayView>(arguments[parameter].value);
  }
};

// A kernel that is loaded on a device.
class Executable {
 public:
  Executable(ir::Kernel kernel, std::string memory);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  [[nodiscard]] const ir::Kernel& kernel() const { return kernel_; }

  // Checks the arguments, and runs the kernel's setup on the host. Empty if the grid is.
  [[nodiscard]] std::optional<BoundLaunch> bind(std::vector<Argument> arguments) const;
  [[nodiscard]] bool rebind(BoundLaunch& launch) const;  // for changed arguments; false if the grid is empty
  virtual void start(BoundLaunch& launch, Stream stream) const = 0;
  void run(std::vector<Argument> arguments, Stream stream) const;  // both

  // Points one of a launch's arrays at memory that is aligned as well.
  void move_array(BoundLaunch& launch, std::size_t parameter, void* address) const;

 protected:
  [[nodiscard]] std::size_t value_count() const { return value_count_; }

 private:
  struct Step {
    const ir::Op* op;
    ir::LaneFunction function;
    std::vector<int> slots;  // of the operands, then of the result
  };

  void bind_argument(const ir::Parameter& parameter, const Argument& argument, ir::Bits*& values) const;
  [[nodiscard]] Error failed(const Step& assertion, const std::vector<ir::Bits>& values) const;

  ir::Kernel kernel_;
  std::string memory_;  // where arrays must be
  std::size_t value_count_ = 0;
  std::vector<ir::Bits> initial_values_;
  std::vector<Step> setup_;
  std::array<int, 3> grid_slots_ = {};
};

}  // namespace bitlathe
