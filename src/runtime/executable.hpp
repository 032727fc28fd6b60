#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "bitlathe/array.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "compiler/ir/ir.hpp"

namespace bitlathe {

// What one of a kernel's parameters is given. A tensor that was left out when compiling gets nothing.
struct Argument {
  Argument() = default;
  Argument(std::int64_t number) : value(number) {}  // NOLINT(*-explicit-*): launches read best as plain lists
  Argument(double number) : value(number) {}        // NOLINT(*-explicit-*)
  Argument(const ArrayView& array, bool is_settled = false)
      : value(&array), settled(is_settled) {}  // NOLINT(*-explicit-*)

  Argument(const std::optional<ArrayView>& array) {  // NOLINT(*-explicit-*)
    if (array) value = &*array;
  }

  // One whose every element the kernel sets, and none reads.
  static Argument output(const ArrayView& array) {
    Argument argument(array);
    argument.replaced = true;
    return argument;
  }

  std::variant<std::monostate, std::int64_t, double, const ArrayView*> value;  // an array has its strides filled in
  bool settled = false;                                                        // no queued work writes the array
  bool replaced = false;
};

// One run of a kernel. The kernel's parameters say which of the arguments it reads and which it writes.
struct Launch {
  std::span<const Argument> arguments;
  std::vector<ir::Bits> values;  // of the parameters, in order; what follows them is the setup's own
  std::array<std::int64_t, 3> grid = {};

  [[nodiscard]] const ArrayView& array(std::size_t parameter) const {
    return *std::get<const ArrayView*>(arguments[parameter].value);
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

  // Checks the arguments, runs the kernel's setup on the host, and starts its grid unless that is empty.
  void run(std::span<const Argument> arguments, Stream stream) const;
  void run(std::initializer_list<Argument> arguments, Stream stream) const { run(std::span(arguments), stream); }
  void validate(std::span<const Argument> arguments) const { static_cast<void>(launch_with(arguments)); }

 protected:
  virtual void start(Launch& launch, Stream stream) const = 0;
  [[nodiscard]] std::size_t value_count() const { return value_count_; }

 private:
  struct Step {
    const ir::Op* op;
    ir::LaneFunction function;
    std::vector<int> slots;  // of the operands, then of the result
  };

  [[nodiscard]] std::optional<Launch> launch_with(std::span<const Argument> arguments) const;
  void bind(const ir::Parameter& parameter, const Argument& argument, ir::Bits*& values) const;
  [[nodiscard]] Error failed(const Step& assertion, const std::vector<ir::Bits>& values) const;

  ir::Kernel kernel_;
  std::string memory_;  // where arrays must be
  std::size_t value_count_ = 0;
  std::vector<ir::Bits> initial_values_;
  std::vector<Step> setup_;
  std::array<int, 3> grid_slots_ = {};
};

}  // namespace bitlathe
